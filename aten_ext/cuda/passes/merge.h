// Joins the partial results of blocks that shared one sum, in a fixed order.
#pragma once

#include "core/row_epilogue.h"
#include "cuda/passes/work_list.h"

namespace sdpa_memeff::passes {

// Attention over each of several shares of the keys. Each sample has [head, query, split] parts.
struct PartialOutputs {
  int splits = 1;                 // Of every sample,
  const Range* listed = nullptr;  // unless a work list gives each its own.
  float* outputs = nullptr;       // [part, value_dim]: weighted sums of V, not yet divided by the row's sum.
  RowTotal* totals = nullptr;     // [part]

  // Counted over all samples.
  SDPA_HOST_DEVICE Range splits_of(int batch) const {
    return listed ? listed[batch] : Range{batch * splits, (batch + 1) * splits};
  }
  SDPA_HOST_DEVICE static int64_t first_part(const Problem& problem, Range splits, int head, int query) {
    const auto [first, end] = splits;
    return (int64_t{first} * problem.heads + head * (end - first)) * problem.queries + query * (end - first);
  }
  SDPA_HOST_DEVICE int64_t part(const Problem& problem, int batch, int head, int query, int split) const {
    return first_part(problem, splits_of(batch), head, query) + split;
  }
};

PartialOutputs allocate_partial_outputs(const Problem& problem, int splits, const plan::Listing& listing,
                                        const WorkList& list, const cuda::Context& context);

// Writes the output, scaled for dropout, and the logsumexp with its padding.
void merge_outputs(const PartialOutputs& partial, const ForwardParams& params, const cuda::Context& context);

// dK and dV from each of `splits` shares of the queries. A row is (batch * key_heads + key_head) * keys + key.
struct PartialGrads {
  int splits = 1;
  float* key = nullptr;    // [row, split, head_dim], fully scaled. Null when dK is not wanted.
  float* value = nullptr;  // [row, split, value_dim], likewise.

  // Counted in rows of `key` or of `value`.
  SDPA_HOST_DEVICE int64_t part(const Problem& problem, int batch, int key_head, int key_row, int split) const {
    return ((int64_t{batch} * problem.key_heads + key_head) * problem.keys + key_row) * splits + split;
  }
};

PartialGrads allocate_partial_grads(const BackwardParams& params, int splits, const cuda::Context& context);

void merge_grads(const PartialGrads& partial, const BackwardParams& params, const cuda::Context& context);

}  // namespace sdpa_memeff::passes
