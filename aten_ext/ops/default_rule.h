// The only rule in the routing that comes from measurements.
#pragma once

#include <ATen/core/grad_mode.h>

#include "ops/call.h"

namespace sdpa_memeff::ops {

// Under PyTorch's default flags: whether we take a CUDA call even if flash or cuDNN would accept it. The call is well
// formed, but of any rank, and its sizes may be symbolic: comparing one adds a guard to a compiled graph.
inline bool is_faster_than_stock(const UserCall& call, int compute_capability) {
  if (call.mask.defined() || call.query.scalar_type() == at::kFloat) return true;
  // The portable kernels are no match for flash attention on its own ground.
  if (compute_capability != 90) return false;
  // Past 128 channels a backward block holds half as many keys, so it adds to dQ twice as often, and cuDNN is ahead.
  const bool trains = at::GradMode::is_enabled() &&
                      (call.query.requires_grad() || call.key.requires_grad() || call.value.requires_grad());
  return !trains || (call.query.sym_size(-1) <= 128 && call.value.sym_size(-1) <= 128);
}

}  // namespace sdpa_memeff::ops
