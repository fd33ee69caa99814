// Splits fp32 tensors into the pieces that the tensor cores multiply (tile/pieces.cuh).
#pragma once

#include <span>

#include "cuda/context.h"
#include "cuda/passes/rows.h"

namespace sdpa_memeff::passes {

// A tensor and the place for its pieces. Piece p of head h is head p * heads + h there. A broadcast axis is cut once,
// and has size 1.
struct Cut {
  static constexpr int kChannelStep = 8;  // Rows of pieces are padded with zeros to a multiple of this.

  RowTensor from;
  RowView to;
};

// Replaces a tensor with scratch memory for its pieces, which the caller must have cut.
Cut make_room_for_pieces(RowTensor& tensor, const cuda::Context& context);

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
