// The two questions that the shim puts to Python. Neither is on the path of an ordinary eager call.
#pragma once

#include "ops/call.h"
#include "ops/routing.h"

namespace sdpa_memeff::ops {

// Whether the tensor is a DTensor.
bool is_distributed(const at::Tensor& tensor);

// Tells the recorder about a call.
void report_call(const UserCall& call, const Route& route);

}  // namespace sdpa_memeff::ops
