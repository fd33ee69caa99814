// Softmax over key tiles that arrive one at a time, and its replay in the backward pass.
#pragma once

#include <cmath>

#include "cuda/tile/fragment.cuh"

namespace sdpa_memeff::tile {

// What a row's softmax comes to. The two stay apart as long as possible: beside a huge maximum, log(sum) rounds away.
struct RowTotal {
  float max;  // In natural-log units; -inf when the row saw no key.
  float sum;  // Of exp(score - max); 0 when the row saw no key.

  SDPA_DEVICE float inverse() const { return sum == 0.f ? 0.f : 1.f / sum; }
  SDPA_DEVICE float logsumexp() const { return sum == 0.f ? 0.f : max + logf(sum); }
  // What a rounded logsumexp lacks, in log2 units.
  SDPA_DEVICE float residual(float logsumexp) const {
    return sum == 0.f ? 0.f : (max - logsumexp) * kLog2e + log2f(sum);
  }
};

// The running state of a thread's two rows. `scale`, which is positive, takes a score to natural-log units.
template <DType kType>
struct OnlineSoftmax {
  float row_max[2] = {-INFINITY, -INFINITY};
  float row_sum[2] = {0.f, 0.f};  // This lane's share.
  float correction[2];            // What the last step asks of everything accumulated before it.

  // Turns scores into weights, exp(scale * (score - row_max)).
  template <int kKeys>
  SDPA_DEVICE void step(Accumulator<kKeys>& scores, float scale) {
    const float to_log2 = scale * kLog2e;
    // Two chains a row, to hide the latency of each.
    float highest[4] = {fmaxf(row_max[0], scores[0]), scores[1], fmaxf(row_max[1], scores[2]), scores[3]};
#pragma unroll
    for (int i = 4; i < scores.kCount; ++i) highest[i % 4] = fmaxf(highest[i % 4], scores[i]);

    float origin[2], shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float new_max = quad_max(fmaxf(highest[2 * half], highest[2 * half + 1]));
      origin[half] = new_max == -INFINITY ? 0.f : new_max;
      correction[half] = ptx::exp2((row_max[half] - origin[half]) * to_log2);
      shift[half] = origin[half] * to_log2;
      row_max[half] = new_max;
    }

    // Folding the subtraction into the multiply below saves an instruction a score, but leaves the rounding error of
    // `shift` in the exponent. That is too coarse for fp32, and for any dtype once scores are huge.
    if (kType == DType::f32 || __any_sync(kAllLanes, fmaxf(fabsf(shift[0]), fabsf(shift[1])) > 256.f)) {
#pragma unroll
      for (int i = 0; i < scores.kCount; ++i) scores[i] -= origin[half_of(i)];
      shift[0] = shift[1] = 0.f;
    }

    float sums[2];
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      scores[i] = ptx::exp2(fmaf(scores[i], to_log2, -shift[half_of(i)]));
      sums[half_of(i)] = column_of(i) == 0 ? scores[i] : sums[half_of(i)] + scores[i];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) row_sum[half] = fmaf(row_sum[half], correction[half], sums[half]);
  }

  // The whole warp must call this.
  SDPA_DEVICE RowTotal total(int half, float scale) const { return {row_max[half] * scale, quad_sum(row_sum[half])}; }
};

// A probability from its log2. The cap keeps it finite when huge scores make the saved logsumexp coarse.
SDPA_DEVICE float probability(float log2_probability) { return ptx::exp2(ptx::min_or_nan(log2_probability, 0.f)); }

}  // namespace sdpa_memeff::tile
