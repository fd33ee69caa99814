// Splits fp32 tensors into the pieces that the tensor cores multiply (tile/pieces.cuh).
#pragma once

#include <span>

#include "cuda/context.h"
#include "cuda/prepare/rows.h"

namespace sdpa_memeff::prepare {

// A tensor and the place for its pieces. Piece p of head h is head p * heads + h there. A broadcast axis is cut once,
// and has size 1.
struct Cut {
  static constexpr int kChannelStep = 8;  // Rows of pieces are padded with zeros to a multiple of this.

  Rows from;
  RowView to;
};

// Replaces a tensor with scratch memory for its pieces, which the caller must have cut.
Cut make_room_for_pieces(Rows& tensor, const cuda::Context& context);

// Replaces each of up to four tensors with its exact pieces.
void split_exactly(std::span<Rows> tensors, const cuda::Context& context);

struct ForwardRows {
  Rows& query;
  Rows& key;
  Rows& value;
  float scale;       // Of the scores.
  bool query_stays;  // The kernel splits it.
};

// The same with quick pieces, unless they would cost these numbers accuracy. Only the GPU learns which it is: the
// result points to the number of pieces.
const int* split_quickly_if_accurate(const ForwardRows& tensors, const cuda::Context& context);

}  // namespace sdpa_memeff::prepare
