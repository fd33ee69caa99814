// What an autograd kernel asks of an op's boxed arguments.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/core/ivalue.h>

#include <algorithm>

namespace sdpa_memeff::ops {

using Arguments = c10::ArrayRef<c10::IValue>;

template <class Predicate>
bool any_tensor(Arguments arguments, Predicate predicate) {
  return std::any_of(arguments.begin(), arguments.end(), [&](const c10::IValue& argument) {
    return argument.isTensor() && argument.toTensor().defined() && predicate(argument.toTensor());
  });
}

inline bool has_tangent(const at::Tensor& tensor) { return tensor._fw_grad(/*level=*/0).defined(); }
inline bool needs_gradient(const at::Tensor& tensor) { return tensor.requires_grad() && at::GradMode::is_enabled(); }

inline bool wants_tangent(Arguments arguments) { return any_tensor(arguments, has_tangent); }
inline bool wants_gradient(Arguments arguments) { return any_tensor(arguments, needs_gradient); }
inline bool wants_any_derivative(Arguments arguments) { return wants_gradient(arguments) || wants_tangent(arguments); }

}  // namespace sdpa_memeff::ops
