// fp32 sums that many blocks add their accumulators to, and the passes that turn them into gradients.
#pragma once

#include "core/params.h"
#include "cuda/context.h"

namespace sdpa_memeff::passes {

// Matrices kept in the order that warps hold them, so that adding to one is a flat, fully coalesced operation:
// [matrix][strip of 16 rows][group of 8 columns][lane][4 elements].
struct GradAccum {
  static constexpr int kGroupFloats = 32 * 4;

  float* data = nullptr;
  int64_t matrices = 0;
  int strips = 0;
  int groups = 0;           // Even.
  bool by_element = false;  // A group is [4 elements][lane] instead, for additions that are not vectors.

  static GradAccum shaped(int64_t matrices, int strips, int columns) {
    return {nullptr, matrices, strips, 2 * ceil_div(columns, 16)};
  }

  size_t bytes() const { return sizeof(float) * matrices * strips * groups * kGroupFloats; }

  SDPA_HOST_DEVICE float* at(int64_t matrix, int strip, int group) const {
    return data + ((matrix * strips + strip) * groups + group) * kGroupFloats;
  }
};

// dQ is a [query, channel] matrix for each sample and head. Packed sequences share their head's; see TileOwner.
inline GradAccum grad_query_accum(const Problem& problem) {
  if (problem.varlen)
    return GradAccum::shaped(problem.heads, problem.varlen.query_rows / 16 + problem.batch, problem.head_dim);
  return GradAccum::shaped(problem.batch * problem.heads, ceil_div(problem.queries, 16), problem.head_dim);
}

SDPA_HOST_DEVICE float* grad_query_strip(const GradAccum& sum, const Problem& problem, const Sequence& sequence,
                                         int batch, int head, int strip) {
  return problem.varlen ? sum.at(head, sequence.query_start / 16 + batch + strip, 0)
                        : sum.at(batch * problem.heads + head, strip, 0);
}

// The matrices of a bias gradient: one for each sample and head that it does not sum over.
struct BiasMatrices {
  int batch;
  int heads;

  SDPA_HOST_DEVICE explicit BiasMatrices(const BackwardParams& params)
      : batch(params.grad_bias.batch_stride ? params.problem.batch : 1),
        heads(params.grad_bias.head_stride ? params.problem.heads : 1) {}

  SDPA_HOST_DEVICE int count() const { return batch * heads; }
  SDPA_HOST_DEVICE int index(int sample, int head) const {
    return (batch > 1 ? sample : 0) * heads + (heads > 1 ? head : 0);
  }
};

inline GradAccum grad_bias_accum(const BackwardParams& params) {
  return GradAccum::shaped(BiasMatrices(params).count(), ceil_div(params.problem.keys, 16), params.problem.queries);
}

// From unscaled [query, channel] matrices.
void store_grad_query(const GradAccum& sum, const BackwardParams& params, const cuda::Context& context);

// From [key, query] matrices.
void store_grad_bias(const GradAccum& sum, const BackwardParams& params, const cuda::Context& context);

}  // namespace sdpa_memeff::passes
