// Softmax over key tiles that arrive one at a time, and its replay in the backward pass.
#pragma once

#include "core/row_epilogue.h"
#include "cuda/tile/fragment.cuh"

namespace sdpa_memeff::tile {

// What takes the sums over a part of a row's keys to the maximum of the whole.
SDPA_DEVICE float share_of(const RowTotal& part, const RowTotal& whole) {
  return ptx::exp2((part.max - (whole.max == -INFINITY ? 0.f : whole.max)) * kLog2e);
}

// What brings a thread's two rows of earlier sums to a new maximum, which after the first few tiles seldom moves.
struct Correction {
  float factors[2];

  template <int kChannels>
  SDPA_DEVICE void apply(Accumulator<kChannels>& sums) const {
    if (__any_sync(kAllLanes, factors[0] != 1.f || factors[1] != 1.f)) sums.scale_rows(factors);
  }
};

// The running state of a thread's two rows. `scale`, which is positive, takes a score to natural-log units. The whole
// warp must make each call.
//
// The origin is always the largest score so far. One that lagged behind would save the search, but the weight that
// dominates a row would no longer be exactly 1, and rounding it to 16 bits would be the output's largest error.
template <DType kType, bool kComparesBits = false>
class OnlineSoftmax {
 public:
  // Turns scores into weights, exp(scale * (score - row_max)).
  template <int kKeys>
  SDPA_DEVICE void step(Accumulator<kKeys>& scores, float scale) {
    raise_max(scores, scale);
    if (is_huge()) subtract_max(scores);
    weigh(scores, scale);
  }

  // ---- The same in parts. The last has no branch, and the exponentials leave most of its issue slots free, so what a
  // caller puts directly after it costs next to nothing.

  template <int kKeys>
  SDPA_DEVICE void raise_max(const Accumulator<kKeys>& scores, float scale) {
    const float to_log2 = scale * kLog2e;
    float highest[2];
    find_max(scores, highest);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float earlier = row_max_[half];
      row_max_[half] = highest[half];
      correction_[half] = ptx::exp2((earlier - origin(half)) * to_log2);
      shift_[half] = origin(half) * to_log2;
      row_sum_[half] = __fmul_rn(row_sum_[half], correction_[half]);
      ptx::pin(row_sum_[half]);  // Or the correction outlives its use.
    }
  }

  // Folding the subtraction into the exponent's multiply saves an instruction a score, but leaves the rounding error of
  // the shift in the exponent. That is too coarse for fp32, and for any dtype once scores are huge.
  SDPA_DEVICE bool is_huge() const { return kType == DType::f32 || __any_sync(kAllLanes, subtracts(0) | subtracts(1)); }

  // Each row decides for itself, so that its bits do not depend on its neighbours.
  template <int kKeys>
  SDPA_DEVICE void subtract_max(Accumulator<kKeys>& scores) {
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) scores[i] -= subtracts(half_of(i)) ? origin(half_of(i)) : 0.f;
#pragma unroll
    for (int half = 0; half < 2; ++half) shift_[half] = subtracts(half) ? 0.f : shift_[half];
  }

  template <int kKeys>
  SDPA_DEVICE void weigh(Accumulator<kKeys>& scores, float scale) {
    const float to_log2 = scale * kLog2e;
    float sums[2];  // Of 32 keys at a time, so that a long row's sum is not rounded for each.
#pragma unroll
    for (int i = 0; i < scores.kCount; i += 2) {
      const int half = half_of(i);
      const bool starts = i % 16 < 4, ends = i % 16 >= 12 || i + 4 >= scores.kCount;
      scores[i] = ptx::exp2(fmaf(scores[i], to_log2, -shift_[half]));
      scores[i + 1] = ptx::exp2(fmaf(scores[i + 1], to_log2, -shift_[half]));
      sums[half] = starts ? scores[i] + scores[i + 1] : sums[half] + (scores[i] + scores[i + 1]);
      if (ends) row_sum_[half] += sums[half];
    }
  }

  SDPA_DEVICE Correction correction() const { return {{correction_[0], correction_[1]}}; }

  template <int kChannels>
  SDPA_DEVICE void rescale(Accumulator<kChannels>& output) const {
    correction().apply(output);
  }

  template <int kChannels>
  SDPA_DEVICE void rescale_anyway(Accumulator<kChannels>& output) const {
    output.scale_rows(correction_);
  }

  SDPA_DEVICE RowTotal total(int half, float scale) const { return {row_max_[half] * scale, quad_sum(row_sum_[half])}; }

 private:
  SDPA_DEVICE float origin(int half) const { return row_max_[half] == -INFINITY ? 0.f : row_max_[half]; }
  SDPA_DEVICE bool subtracts(int half) const { return kType == DType::f32 || fabsf(shift_[half]) > 256.f; }

  SDPA_DEVICE static int bits_of(float value) { return static_cast<int>(__float_as_uint(value)); }

  template <int kKeys>
  SDPA_DEVICE void find_max(const Accumulator<kKeys>& scores, float (&highest)[2]) const {
    if (kComparesBits && __all_sync(kAllLanes, (bits_of(row_max_[0]) | bits_of(row_max_[1])) >= 0)) {
      find_lane_max_by_bits(scores, highest);
    } else {
      find_lane_max(scores, highest);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) highest[half] = quad_max(highest[half]);
  }

  template <int kKeys>
  SDPA_DEVICE void find_lane_max(const Accumulator<kKeys>& scores, float (&highest)[2]) const {
    float chains[8];  // Four a row, to hide the latency of each.
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) chains[i % 8] = i < 8 ? scores[i] : fmaxf(chains[i % 8], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* own = chains + 2 * half;
      highest[half] = fmaxf(row_max_[half], fmaxf(fmaxf(own[0], own[1]), fmaxf(own[4], own[5])));
    }
  }

  // Hopper takes the largest of three integers in one instruction, but only of two floats. A float without a sign
  // compares with any other as their bits do, so this finds the same once the maximum so far has none.
  template <int kKeys>
  SDPA_DEVICE void find_lane_max_by_bits(const Accumulator<kKeys>& scores, float (&highest)[2]) const {
    int chains[4];
#pragma unroll
    for (int i = 0; i < scores.kCount; i += 2) {
      const int so_far = i < 8 ? bits_of(row_max_[half_of(i)]) : chains[i / 2 % 4];
      chains[i / 2 % 4] = ptx::max_of_three(so_far, bits_of(scores[i]), bits_of(scores[i + 1]));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) highest[half] = __uint_as_float(larger(chains[half], chains[half + 2]));
  }

  float row_max_[2] = {-INFINITY, -INFINITY};
  float row_sum_[2] = {0.f, 0.f};  // This lane's share.
  float correction_[2];
  float shift_[2];
};

// A probability from its log2. The cap keeps it finite when huge scores make the saved logsumexp coarse.
SDPA_DEVICE float probability(float log2_probability) { return ptx::exp2(ptx::min_or_nan(log2_probability, 0.f)); }

}  // namespace sdpa_memeff::tile
