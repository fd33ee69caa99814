// Gathers the facts of a call to F.scaled_dot_product_attention, from which plan/route.h decides who gets it.
#pragma once

#include <optional>

#include "ops/call.h"
#include "plan/route.h"

namespace sdpa_memeff::ops {

using plan::Route;

// Whether our kernels could run the call if it is well formed, whatever the switch and the flags say.
bool is_within_reach(const UserCall& call);

// The route of a call that we may not take, however well formed it is.
std::optional<Route> rule_out(const UserCall& call, bool enabled);

// The route of any other call, once it has been checked.
Route choose(const UserCall& call);

}  // namespace sdpa_memeff::ops
