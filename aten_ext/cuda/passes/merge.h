// Joins the partial results of blocks that shared one sum, in a fixed order.
#pragma once

#include "core/row_epilogue.h"
#include "cuda/context.h"

namespace sdpa_memeff::passes {

// Attention over each of `splits` shares of the keys. A row is (batch * heads + head) * queries + query.
struct PartialOutputs {
  int splits = 1;
  float* outputs = nullptr;    // [row, split, value_dim]: weighted sums of V, not yet divided by the row's sum.
  RowTotal* totals = nullptr;  // [row, split]
};

PartialOutputs allocate_partial_outputs(const Problem& problem, int splits, const cuda::Context& context);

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
