// Softmax over key tiles that arrive one at a time, and its replay in the backward pass.
#pragma once

#include <cmath>

#include "cuda/tile/fragment.cuh"

namespace sdpa_memeff::tile {

// What a row's softmax comes to. The two stay apart as long as possible: beside a huge maximum, log(sum) rounds away.
struct RowTotal {
  float max;  // Its largest score or one not far below, in natural-log units; -inf when it saw no key.
  float sum;  // Of exp(score - max); 0 when the row saw no key.

  SDPA_DEVICE float inverse() const { return sum == 0.f ? 0.f : __fdividef(1.f, sum); }
  SDPA_DEVICE float logsumexp(float if_empty) const { return sum == 0.f ? if_empty : max + logf(sum); }
  // What takes the sums over a part of the row's keys to this maximum.
  SDPA_DEVICE float share_of(const RowTotal& part) const {
    return ptx::exp2((part.max - (max == -INFINITY ? 0.f : max)) * kLog2e);
  }
  // What a rounded logsumexp lacks, in log2 units. A gap that rounding cannot explain means that the logsumexp covers
  // more keys than this call, as in ring attention, and must stay as it is.
  SDPA_DEVICE float residual(float logsumexp) const {
    const float gap = (max - logsumexp) * kLog2e + log2f(sum);
    return fabsf(gap) <= fabsf(logsumexp) * 0x1p-20f ? gap : 0.f;
  }
};

// The running state of a thread's two rows. `scale`, which is positive, takes a score to natural-log units. The whole
// warp must make each call.
template <DType kType>
class OnlineSoftmax {
 public:
  float correction[2];  // What the last rise of the maximum asks of everything accumulated before it.

  // Turns scores into weights, exp(scale * (score - row_max)).
  template <int kKeys>
  SDPA_DEVICE void step(Accumulator<kKeys>& scores, float scale) {
    raise_max(scores, scale);
    float sums[2];
    for_each_pair(scores, scale, sums, [&](int i, float low, float high) { scores[i] = low, scores[i + 1] = high; });
    add_sums(sums);
  }

  // The same in two calls, for 16-bit weights, and mostly without looking for the maximum at all.
  //
  // Any earlier score serves as the origin as long as the weights stay small, and their sum, which is needed anyway,
  // shows whether they did. So once the maximum has stopped climbing, a tile is weighed against the old one, and done
  // again in the rare case that this was wrong. Each call returns whether `correction` has become due.
  template <int kKeys>
  SDPA_DEVICE bool begin_step(Accumulator<kKeys>& scores, float scale) {
    if (steady_) return false;
    raise_max(scores, scale);
    return true;
  }

  template <int kKeys>
  SDPA_DEVICE bool finish_step(Accumulator<kKeys>& scores, float scale, bool raised, Operand<kType, kKeys>& weights) {
    constexpr float kLargestSum = kKeys / 2;  // Twice what a lane gets when every score equals the maximum.
    float sums[2];
    for (;; raised = true) {
      for_each_pair(scores, scale, sums, [&](int i, float low, float high) {
        weights.blocks[0][i / 8][i / 2 % 4] = ptx::pack<kType>(low, high);
      });
      ptx::pin(sums[0]), ptx::pin(sums[1]);  // Or the additions may sink, and keep every weight alive until then.
      if (__all_sync(kAllLanes, raised || !(fmaxf(sums[0], sums[1]) > kLargestSum))) break;
      raise_max(scores, scale);
    }
    add_sums(sums);
    return raised;
  }

  SDPA_DEVICE RowTotal total(int half, float scale) const { return {row_max_[half] * scale, quad_sum(row_sum_[half])}; }

 private:
  template <int kKeys>
  SDPA_DEVICE void raise_max(Accumulator<kKeys>& scores, float scale) {
    const float to_log2 = scale * kLog2e;
    // Four chains a row, to hide the latency of each.
    float highest[8];
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) highest[i % 8] = i < 8 ? scores[i] : fmaxf(highest[i % 8], scores[i]);

    float origin[2];
    bool steady = true;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* chains = highest + 2 * half;
      const float lane_max = fmaxf(fmaxf(chains[0], chains[1]), fmaxf(chains[4], chains[5]));
      const float old_max = row_max_[half], new_max = fmaxf(old_max, quad_max(lane_max));
      origin[half] = new_max == -INFINITY ? 0.f : new_max;
      correction[half] = ptx::exp2((old_max - origin[half]) * to_log2);
      steady &= (new_max != -INFINITY) & ((old_max == -INFINITY) | (correction[half] > 1.f / 8));  // No branches.
      shift_[half] = origin[half] * to_log2;
      row_max_[half] = new_max;
      row_sum_[half] *= correction[half];
    }

    // Folding the subtraction into the exponent's multiply saves an instruction a score, but leaves the rounding error
    // of `shift_` in the exponent. That is too coarse for fp32, and for any dtype once scores are huge.
    if (kType == DType::f32 || __any_sync(kAllLanes, fmaxf(fabsf(shift_[0]), fabsf(shift_[1])) > 256.f)) {
#pragma unroll
      for (int i = 0; i < scores.kCount; ++i) scores[i] -= origin[half_of(i)];
      shift_[0] = shift_[1] = 0.f;
      steady = false;
    }
    steady_ = __all_sync(kAllLanes, steady);
  }

  // Calls take(i, weight i, weight i + 1) for each even i.
  template <int kKeys, class Take>
  SDPA_DEVICE void for_each_pair(const Accumulator<kKeys>& scores, float scale, float (&sums)[2], Take take) const {
#pragma unroll
    for (int i = 0; i < scores.kCount; i += 2) {
      const int half = half_of(i);
      const float low = ptx::exp2(fmaf(scores[i], scale * kLog2e, -shift_[half]));
      const float high = ptx::exp2(fmaf(scores[i + 1], scale * kLog2e, -shift_[half]));
      sums[half] = i < 4 ? low + high : sums[half] + (low + high);
      take(i, low, high);
    }
  }

  SDPA_DEVICE void add_sums(const float (&sums)[2]) { row_sum_[0] += sums[0], row_sum_[1] += sums[1]; }

  float row_max_[2] = {-INFINITY, -INFINITY};
  float row_sum_[2] = {0.f, 0.f};  // This lane's share.
  float shift_[2] = {0.f, 0.f};    // The maximum in log2 units.
  bool steady_ = false;            // For the whole warp.
};

// A probability from its log2. The cap keeps it finite when huge scores make the saved logsumexp coarse.
SDPA_DEVICE float probability(float log2_probability) { return ptx::exp2(ptx::min_or_nan(log2_probability, 0.f)); }

}  // namespace sdpa_memeff::tile
