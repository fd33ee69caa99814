// PyTorch's derivative formulas for the efficient ops serve the common case at the least host time. The calls that they
// refuse or get wrong go to sdpa_memeff::derive_<op>, which python/sdpa_memeff/_autograd.py defines.
#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/arguments.h"
#include "ops/backend.h"
#include "ops/switch.h"

namespace sdpa_memeff::ops {
namespace {

// The low-level forward op's formula forgets its last two arguments, seqlen_k and window_size.
bool low_level_formula_fails(Arguments arguments) {
  const bool forgets = !arguments[arguments.size() - 2].isNone() || !arguments.back().isNone();
  return (forgets && wants_gradient(arguments)) || wants_tangent(arguments);
}

class DerivativeRouter final : public c10::OperatorKernel {
 public:
  DerivativeRouter(const std::string& name, c10::DispatchKey key, bool (*stock_fails)(Arguments))
      : stock_(find("aten::" + name).getComputedKernelForDispatchKey(key)),
        ours_(find("sdpa_memeff::derive" + name)),
        stock_fails_(stock_fails) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const Arguments arguments = torch::jit::last(*stack, op.schema().arguments().size());
    // The first argument is the query or the output's gradient.
    if (is_enabled() && stock_fails_(arguments) && any_tensor(arguments.slice(0, 1), has_kernels_for)) {
      ours_.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
    } else {
      stock_.callBoxed(op, keys, stack);
    }
  }

 private:
  static c10::OperatorHandle find(const std::string& name) {
    return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  }

  c10::SafeKernelFunction stock_;
  c10::OperatorHandle ours_;
  bool (*stock_fails_)(Arguments);
};

}  // namespace

void override_derivatives(torch::Library& library, c10::DispatchKey key) {
  const auto route = [&](const char* name, bool (*stock_fails)(Arguments)) {
    library.impl(name,
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<DerivativeRouter>(name, key, stock_fails)));
  };
  // No formula supports forward mode, and the backward ops have none at all.
  route("_scaled_dot_product_efficient_attention", wants_tangent);
  route("_scaled_dot_product_efficient_attention_backward", wants_any_derivative);
  route("_efficient_attention_forward", low_level_formula_fails);
  route("_efficient_attention_backward", wants_any_derivative);
}

}  // namespace sdpa_memeff::ops
