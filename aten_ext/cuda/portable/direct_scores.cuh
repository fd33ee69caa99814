// From Q * transpose(K) to scores without a summary: each thread reads its own elements of the mask and the bias.
#pragma once

#include "cuda/portable/scores.cuh"

namespace sdpa_memeff::portable {

template <DType kType, int kKeys>
class DirectScores {
 public:
  SDPA_DEVICE DirectScores(const Problem& problem, const Strip& strip) : problem_(problem), keys_(strip.sequence.keys) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto row_of = [&](const ScoreView& view) {
        return view ? view.offset(strip.batch, strip.heads[half], strip.rows[half], 0) : 0;
      };
      bias_rows_[half] = row_of(problem.bias);
      mask_rows_[half] = row_of(problem.mask);
      seen_[half] = problem.keys_seen_by(strip.sequence, strip.batch, strip.rows[half]);
    }
    bias_.clear();
  }

  // Comes well before finish(), to hide the wait.
  SDPA_DEVICE void load(int first_key) {
    visible_ = {};
    visible_.keep_range(0, seen_[0], first_key);
    visible_.keep_range(1, seen_[1], first_key);
    if (problem_.bias) {
      kType == DType::f32 || problem_.bias.dtype == DType::f32 ? load_bias<DType::f32>(first_key)
                                                               : load_bias<kType>(first_key);
    }
    if (problem_.mask.dtype == DType::bits) {
      load_bits(first_key);
    } else if (problem_.mask) {
      for_each<unsigned char>(problem_.mask, mask_rows_, first_key,
                              [&](int i, const unsigned char* at) { visible_.keep_if(i, __ldg(at)); });
    }
  }

  // Afterwards each element is its score, which is -inf where the key is hidden, even if its product is NaN.
  template <class FindStrip>
  SDPA_DEVICE tile::CapDerivative<kType, kKeys> finish(tile::Accumulator<kKeys>& scores, int first_key,
                                                       FindStrip find_strip) const {
    const auto derivative =
        tile::to_scores<kType>(scores, problem_.score, /*biased=*/true, tile::reader_of(bias_),
                               [&] { return find_strip().template alibi<false>(problem_.score, first_key); });
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      if (!visible_[i] || bias_[i] == -INFINITY) scores[i] = -INFINITY;
    }
    return derivative;
  }

  // From the first key that any of the warp's rows sees to the last.
  SDPA_DEVICE Range keys_seen() const {
    Range any{keys_, 0};
#pragma unroll
    for (const Range& seen : seen_) {
      if (!seen.is_empty()) any = {smaller(any.begin, seen.begin), larger(any.end, seen.end)};
    }
    return {__reduce_min_sync(tile::kAllLanes, any.begin), __reduce_max_sync(tile::kAllLanes, any.end)};
  }

 private:
  SDPA_DEVICE void load_bits(int first_key) {
    static_assert(kKeys == 16, "a row's bits are half a word");
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t* row = static_cast<const uint32_t*>(problem_.mask.data) + mask_rows_[half];
      const uint32_t mine = __ldg(row + first_key / 32) >> (first_key % 32 + tile::lane_column());
      visible_.rows[half] &= (mine & 3) | (mine >> 8 & 3) << 2;
    }
  }

  template <DType kBiasType>
  SDPA_DEVICE void load_bias(int first_key) {
    using Element = tile::Element<kBiasType>;
    for_each<Element>(problem_.bias, bias_rows_, first_key,
                      [&](int i, const Element* at) { bias_[i] = tile::load_element<kBiasType>(at); });
  }

  // Calls take(i, address) for each of the thread's elements. Keys past the end, which are hidden, repeat the last.
  template <class T, class Take>
  SDPA_DEVICE void for_each(const ScoreView& view, const int64_t (&rows)[2], int first_key, Take take) const {
    const T* const starts[2] = {static_cast<const T*>(view.data) + rows[0], static_cast<const T*>(view.data) + rows[1]};
    const int first = first_key + tile::lane_column();
    if (view.key_stride == 1 && first_key + kKeys <= keys_) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) take(i, starts[tile::half_of(i)] + first + tile::column_of(i));
    } else {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        take(i, starts[tile::half_of(i)] + smaller<uint32_t>(first + tile::column_of(i), keys_ - 1) * view.key_stride);
      }
    }
  }

  const Problem& problem_;
  const int keys_;  // At least 1, if anything is loaded.
  int64_t bias_rows_[2];
  int64_t mask_rows_[2];
  Range seen_[2];
  tile::Accumulator<kKeys> bias_;
  tile::ScoreBits<kKeys> visible_;
};

}  // namespace sdpa_memeff::portable
