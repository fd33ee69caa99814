// From Q * transpose(K) to scores: the scale, the bias, and everything that hides a key.
#pragma once

#include "cuda/portable/args.h"
#include "cuda/portable/thread.cuh"
#include "cuda/tile/bits.cuh"
#include "cuda/tile/score.cuh"
#include "cuda/tile/store.cuh"

namespace sdpa_memeff::portable {

// Where a thread's scores lie. Rows are queries and columns keys, or the reverse in a transposed kernel.
struct Strip {
  int batch;
  Sequence sequence;
  Range block_rows;  // Not empty, and inside the sequence.
  int heads[2];      // Of the thread's two rows. One that does not exist stands in for one that does.
  int rows[2];

  template <bool kTransposed>
  SDPA_DEVICE tile::Alibi alibi(const ScoreMod& mod, int first_column) const {
    return tile::Alibi::of<kTransposed>(mod, sequence, batch, heads, rows, first_column);
  }
};

// Whether ScoreTile applies the scale itself. Otherwise that is left to the exponential, where it is free, but where
// only the backward pass rounds the scaled score. In fp32 the passes' weights would then differ enough to show in dQ.
template <class C>
SDPA_DEVICE bool scales_early(const Problem& problem) {
  return C::kType == DType::f32 || problem.bias || !problem.score.is_plain() || problem.batch_invariant;
}

template <class C>
SDPA_DEVICE float late_scale(const Problem& problem) {
  return scales_early<C>(problem) ? 1.f : problem.score.scale;
}

template <class C>
class ScoreTile {
 public:
  using Scores = tile::Accumulator<C::kColumns>;
  using CapDerivative = tile::CapDerivative<C::kType, C::kColumns>;

  // Comes before the product, which then hides the wait for the mask's bits.
  SDPA_DEVICE ScoreTile(const Scoring& scoring, const Strip& strip, int column_tile, bool partial)
      : scoring_(scoring), first_column_(column_tile * C::kColumns), partial_(partial) {
    if (!is_masked()) return;
    const int row_tile = strip.block_rows.begin / C::kRows;
    const int64_t index = C::kTransposed ? scoring.summary.index(strip.batch, strip.heads[0], column_tile, row_tile)
                                         : scoring.summary.index(strip.batch, strip.heads[0], row_tile, column_tile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      visible_.keep_summary(half, scoring.summary.bits + index * C::kRows * 4, strip.rows[half] % C::kRows);
    }
  }

  // Afterwards late_scale() times each element is its score, which is -inf where the key is hidden.
  SDPA_DEVICE CapDerivative finish(Scores& scores, const Strip& strip) {
    const Problem& problem = scoring_.problem;
    CapDerivative derivative;
    if (scales_early<C>(problem)) {
      derivative = tile::to_scores<C::kType>(
          scores, problem.score, problem.bias && (partial_ || problem.mask), [&](auto use) { read_bias(strip, use); },
          [&] { return strip.alibi<C::kTransposed>(problem.score, first_column_); });
    }

    const Sequence& sequence = strip.sequence;
    const Range inner =
        C::kTransposed ? sequence.queries_seeing_all(strip.block_rows) : sequence.keys_seen_by_all(strip.block_rows);
    const bool on_edge = first_column_ < inner.begin || first_column_ + C::kColumns > inner.end;
    const bool ranged = is_ranged(strip);
    if (on_edge || (ranged && !C::kTransposed)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = strip.rows[half];
        visible_.keep_range(
            half, C::kTransposed ? sequence.queries_seeing(row) : problem.keys_seen_by(sequence, strip.batch, row),
            first_column_);
      }
    }
    if (C::kTransposed && ranged) {
      visible_.keep_ranges_of_columns(problem.ranges, strip.batch, first_column_, sequence.queries,
                                      strip.block_rows.begin + warp_row());
    }
    if (on_edge || ranged || is_masked()) visible_.select(scores, -INFINITY);
    return derivative;
  }

 private:
  SDPA_DEVICE bool is_masked() const { return partial_ && scoring_.problem.mask; }

  SDPA_DEVICE bool is_ranged(const Strip& strip) const {
    if (!scoring_.ranges) return false;
    const int own = strip.block_rows.begin / C::kRows, other = first_column_ / C::kColumns;
    const auto state = scoring_.ranges.state(strip.batch, C::kTransposed ? other : own, C::kTransposed ? own : other);
    return in_whole_warp(state != tile::TileState::full);
  }

  template <class Use>
  SDPA_DEVICE void read_bias(const Strip& strip, Use use) const {
    if constexpr (C::kType != DType::f32) {
      if (scoring_.problem.bias.dtype != DType::f32) return read_bias_of<C::kType>(strip, use);
    }
    read_bias_of<DType::f32>(strip, use);
  }

  template <DType kBiasType, class Use>
  SDPA_DEVICE void read_bias_of(const Strip& strip, Use use) const {
    const ScoreView& bias = scoring_.problem.bias;
    const auto row = [&](int half) {
      const int query = C::kTransposed ? first_column_ : strip.rows[half];
      const int key = C::kTransposed ? strip.rows[half] : first_column_;
      return static_cast<const tile::Element<kBiasType>*>(bias.data) +
             bias.offset(strip.batch, strip.heads[half], query, key);
    };
    const tile::Element<kBiasType>* const rows[2] = {row(0), row(1)};
    const int columns = (C::kTransposed ? strip.sequence.queries : strip.sequence.keys) - first_column_;
    if constexpr (kBiasType != DType::f32 && !C::kTransposed) {
      if (scoring_.aligned_bias && columns >= C::kColumns) return read_aligned_bias(rows, use);
    }
    const int64_t column_stride = C::kTransposed ? bias.query_stride : bias.key_stride;
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) {
      const int column = tile::lane_column() + tile::column_of(i);
      use(i, column < columns ? tile::load_element<kBiasType>(rows[tile::half_of(i)] + column * column_stride) : 0.f);
    }
  }

  // Each lane loads 16 bytes of a row, and its quad trades them for pairs.
  template <class Use>
  SDPA_DEVICE void read_aligned_bias(const uint16_t* const (&rows)[2], Use use) const {
#pragma unroll
    for (int first = 0; first < C::kColumns; first += 32) {
      uint32_t pairs[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 chunk = __ldg(reinterpret_cast<const uint4*>(rows[half] + first + 4 * tile::lane_column()));
        uint32_t words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
        tile::transpose_quad(words);
#pragma unroll
        for (int w = 0; w < 4; ++w) pairs[w / 2][w % 2 * 2 + half] = words[w];
      }
      tile::read_bias_block<C::kType>(first / 16, pairs[0], use);
      tile::read_bias_block<C::kType>(first / 16 + 1, pairs[1], use);
    }
  }

  const Scoring& scoring_;
  int first_column_;
  bool partial_;
  tile::ScoreBits<C::kColumns> visible_;
};

}  // namespace sdpa_memeff::portable
