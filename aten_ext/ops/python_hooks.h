// The library's calls to Python. None is on the path of an ordinary eager call.
#pragma once

#include "ops/arguments.h"
#include "plan/route.h"

namespace sdpa_memeff::ops {

// Goes straight to the op's Python function, so that no mode or subclass sees the call.
inline void call_python(const char* name, c10::Stack& stack) {
  find_op(name).callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
}

// Makes what an op gave below autograd a function of its arguments, in forward mode, under torch.func and to any order.
// The arguments are a Call, or BackwardInputs and a Call.
template <class Results, class... Structs>
Results with_derivatives(const Results& results, const Structs&... arguments) {
  c10::List<std::optional<at::Tensor>> list;
  for (const at::Tensor& result : results) list.push_back(if_defined(result));
  c10::Stack stack{list};
  (box(stack, arguments), ...);
  call_python(sizeof...(arguments) == 1 ? "sdpa_memeff::derive_attention" : "sdpa_memeff::derive_attention_backward",
              stack);
  return pop_results<Results>(stack);
}

inline bool is_dtensor(const at::Tensor& tensor) {
  if (!tensor.key_set().has(c10::DispatchKey::Python)) return false;
  c10::Stack stack{tensor};
  call_python("sdpa_memeff::is_dtensor", stack);
  return stack.back().toBool();
}

// Takes off one wrapper of torch.func's grad or jvp, whose C++ header needs another that torch does not install.
inline at::Tensor unwrapped(const at::Tensor& tensor) {
  c10::Stack stack{tensor};
  call_python("sdpa_memeff::unwrapped", stack);
  return stack.back().toTensor();
}

// Raises a UserWarning. One from C++ would go straight to stderr, past Python's filters, in a call through torch.ops.
inline void warn_in_python(const std::string& message) {
  c10::Stack stack{message};
  call_python("sdpa_memeff::warn", stack);
}

// Has the graph that is being traced guarded on the switch.
inline void report_traced_dropout(bool enabled) {
  c10::Stack stack{enabled};
  call_python("sdpa_memeff::traced_dropout", stack);
}

// Tells the recorder about a call.
inline void report_call(const UserCall& call, const plan::Route& route) {
  c10::Stack stack{call.query, call.key,        call.value, if_defined(call.mask), call.dropout_p, call.is_causal,
                   call.scale, call.enable_gqa, route.ours, route.reason};
  call_python("sdpa_memeff::observe_call", stack);
}

}  // namespace sdpa_memeff::ops
