// The library's calls to Python. None is on the path of an ordinary eager call.
#pragma once

#include <ATen/core/stack.h>

#include "ops/call.h"
#include "ops/routing.h"

namespace sdpa_memeff::ops {

// Goes straight to the op's Python function, so that no mode or subclass sees the call.
void call_python(const char* name, c10::Stack& stack);

// Whether the tensor is a DTensor.
bool is_dtensor(const at::Tensor& tensor);

// Raises a UserWarning. One from C++ would go straight to stderr, past Python's filters, in a call through torch.ops.
void warn_in_python(const std::string& message);

// Tells the recorder about a call.
void report_call(const UserCall& call, const Route& route);

}  // namespace sdpa_memeff::ops
