// Splits fp32 tensors into the pieces that the tensor cores multiply (tile/pieces.cuh).
#pragma once

#include <span>

#include "cuda/context.h"
#include "cuda/passes/rows.h"

namespace sdpa_memeff::passes {

// Replaces each of up to four tensors with its bf16x3 pieces.
void split_bf16x3(std::span<RowTensor> tensors, const cuda::Context& context);

struct ForwardRows {
  RowTensor& query;
  RowTensor& key;
  RowTensor& value;
  float scale;       // Of the scores.
  bool query_stays;  // The kernel splits it.
};

// The same with fp16x2 pieces, unless they would cost these numbers accuracy. Only the GPU learns which it is: the
// result points to the number of pieces.
const int* split_fp16x2_if_accurate(const ForwardRows& tensors, const cuda::Context& context);

}  // namespace sdpa_memeff::passes
