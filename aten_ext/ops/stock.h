// What PyTorch's own backends would do with a call.
#pragma once

#include <torch/headeronly/version.h>

#include <string>

#include "ops/call.h"
#include "plan/route.h"

namespace sdpa_memeff::ops {

using plan::StockBackend;

inline constexpr bool kStockEfficientGroupsHeads = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14;
inline constexpr bool kStockFusesThreeDimensions = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14;

const char* name_of(StockBackend backend);
StockBackend backend_named(const std::string& name);

// The order that PyTorch's chooser would go by for this call.
plan::PriorityOrder priority_order(const UserCall& call);

bool is_switched_on(StockBackend backend);

// What can be said of a backend's answer without asking, and without a guard.
enum class Verdict { refuses, unknown, accepts };
Verdict foresee(const UserCall& call, StockBackend backend);

// Whether PyTorch would choose its math backend for the call as it is.
bool stock_would_use_math(const UserCall& call);

// Whether the backend is switched on and would accept the call, if gradients were needed or if they were not. For a
// call without dropout, `if_training` must be what the call itself says. Without it, the call is taken as it is.
bool stock_accepts(const UserCall& call, StockBackend backend, std::optional<bool> if_training = std::nullopt);

}  // namespace sdpa_memeff::ops
