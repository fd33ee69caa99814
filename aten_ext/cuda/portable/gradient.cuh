// From scores and dP to the gradient of the scores, which all three backward kernels recompute.
#pragma once

#include "cuda/portable/query_block.cuh"
#include "cuda/tile/softmax.cuh"

namespace sdpa_memeff::portable {

// One query's entries in passes::RowStats.
struct QueryStats {
  float logsumexp;
  float lse_low;
  float delta;

  // The scaled score is rounded, as the row's maximum was, so that a key which dominates its row gets exactly 1. The
  // logsumexp comes off before the change of base, which would overflow a score of finfo.min.
  SDPA_DEVICE float probability(float score, float scale) const {
    return tile::probability(fmaf(__fmul_rn(score, scale) - logsumexp, kLog2e, -lse_low));
  }

  // `grad_weight` is an element of dO * transpose(V), or zero if it was dropped.
  SDPA_DEVICE float grad_score(float probability, float grad_weight, float keep_scale) const {
    return probability * fmaf(grad_weight, keep_scale, -delta);
  }
};

// The statistics of a thread's two queries.
struct StripStats {
  QueryStats rows[2];

  template <class C>
  SDPA_DEVICE StripStats(const passes::RowStats& stats, const QueryBlock<C>& block) {
    const int64_t first = stats.delta.offset(block.batch, block.first_head, block.sequence.query_start);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t index = first + block.query(row_in_block(half));
      rows[half] = {stats.logsumexp.data[index], stats.lse_low ? stats.lse_low.data[index] : 0.f,
                    stats.delta.data[index]};
    }
  }

  // Turns finished scores into their gradient.
  template <int kKeys>
  SDPA_DEVICE void differentiate(tile::Accumulator<kKeys>& scores, const tile::Accumulator<kKeys>& grad_weights,
                                 float scale, float keep_scale) const {
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      const QueryStats& row = rows[tile::half_of(i)];
      scores[i] = row.grad_score(row.probability(scores[i], scale), grad_weights[i], keep_scale);
    }
  }
};

}  // namespace sdpa_memeff::portable
