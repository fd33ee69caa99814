// The only rule in the routing that comes from measurements.
#pragma once

#include "ops/call.h"

namespace sdpa_memeff::ops {

// Under PyTorch's default flags: whether we take a CUDA call even if flash or cuDNN would accept it. The call is well
// formed, but of any rank, and its sizes may be symbolic: comparing one adds a guard to a compiled graph.
inline bool is_faster_than_stock(const UserCall& call, int compute_capability) {
  return compute_capability == 90 || call.mask.defined() || call.query.scalar_type() == at::kFloat;
}

}  // namespace sdpa_memeff::ops
