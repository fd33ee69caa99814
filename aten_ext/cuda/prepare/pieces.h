// Splits fp32 tensors into the three bf16 pieces that the tensor cores multiply.
#pragma once

#include <span>

#include "core/views.h"
#include "cuda/context.h"

namespace sdpa_memeff::prepare {

struct Rows {
  RowView view;
  int batch;
  int heads;
  int rows;
  int channels;
};

// Replaces each of up to four tensors with its pieces, in one launch. Piece p of head h is head p * heads + h of the
// new view. A broadcast axis is split once, and comes back with size 1.
void split_into_pieces(std::span<Rows> tensors, const cuda::Context& context);

}  // namespace sdpa_memeff::prepare
