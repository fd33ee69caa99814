// Who gets a call to F.scaled_dot_product_attention: our kernels, or whatever PyTorch would have picked.
#pragma once

#include <optional>

#include "ops/call.h"

namespace sdpa_memeff::ops {

struct Route {
  bool ours;
  const char* reason;
  bool to_stock_kernel = false;  // PyTorch will pick the efficient op, and its own kernel is to run behind that.
};

// The route of a call that we may not take, however well formed it is.
std::optional<Route> rule_out(const UserCall& call);

// The route of any other call, once it has been checked.
Route choose(const UserCall& call);

}  // namespace sdpa_memeff::ops
