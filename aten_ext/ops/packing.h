// The checks on packed sequences.
#pragma once

#include "ops/call.h"

namespace sdpa_memeff::ops {

// Throws unless the offsets are well formed, as far as the host can tell. Too small a bound on the keys is raised.
Sizes check_packing(const Call& call);

// Throws if sequences with offsets on the CPU share keys, whose gradients the kernels could not add up.
void check_keys_are_disjoint(const Call& call);

}  // namespace sdpa_memeff::ops
