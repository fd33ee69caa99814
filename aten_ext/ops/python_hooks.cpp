#include "ops/python_hooks.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace sdpa_memeff::ops {

void call_python(const char* name, c10::Stack& stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxedForDispatchKey(
      c10::DispatchKey::CompositeImplicitAutograd, stack);
}

bool is_dtensor(const at::Tensor& tensor) {
  if (!tensor.key_set().has(c10::DispatchKey::Python)) return false;
  c10::Stack stack{tensor};
  call_python("sdpa_memeff::is_dtensor", stack);
  return stack.back().toBool();
}

void warn_in_python(const std::string& message) {
  c10::Stack stack{message};
  call_python("sdpa_memeff::warn", stack);
}

void report_call(const UserCall& call, const Route& route) {
  c10::Stack stack{call.query, call.key,        call.value, if_defined(call.mask), call.dropout_p, call.is_causal,
                   call.scale, call.enable_gqa, route.ours, route.reason};
  call_python("sdpa_memeff::observe_call", stack);
}

}  // namespace sdpa_memeff::ops
