// A bool mask belongs to the caller, who may change it before the backward pass: PyTorch's own backends save a copy.
#pragma once

#include "ops/arguments.h"

namespace sdpa_memeff::ops {

// The dtype of a tensor of DType::bits, whose last dimension counts words. No user's mask has it.
inline constexpr at::ScalarType kBitsDtype = at::kUInt32;

// Replaces the bool mask of a call that autograd is about to save by one of our own, at its unexpanded size. `operands`
// are the query, the key and the value. The copy is packed to bits if `may_pack`, and if the call is on real data.
void take_over_mask(c10::IValue& mask, Arguments operands, bool may_pack);

}  // namespace sdpa_memeff::ops
