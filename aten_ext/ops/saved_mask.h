// A mask belongs to the caller, who may change it before the backward pass wherever PyTorch would have saved a copy.
#pragma once

#include "ops/arguments.h"

namespace sdpa_memeff::ops {

inline bool is_bool(const c10::IValue& mask) { return mask.isTensor() && mask.toTensor().scalar_type() == at::kBool; }

// Replaces the bool mask among the arguments of a call that autograd is about to save by one of our own, at its
// unexpanded size. The copy is packed to bits if `may_pack`, and if the call is on real data.
void take_over_mask(c10::IValue& mask, const Arguments& arguments, bool may_pack);

// The call's additive mask, or a copy if we would save it as it is and PyTorch would not.
at::Tensor savable_mask(const UserCall& call);

}  // namespace sdpa_memeff::ops
