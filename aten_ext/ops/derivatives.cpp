// PyTorch's derivative formulas for the efficient ops serve the common case at the least host time. The calls that they
// refuse or get wrong go to sdpa_memeff::derive_<op>, which python/sdpa_memeff/_autograd.py defines.
#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/arguments.h"
#include "ops/backend.h"
#include "ops/saved_mask.h"
#include "ops/switch.h"

namespace sdpa_memeff::ops {
namespace {

// The low-level forward op's formula forgets its last two arguments, seqlen_k and window_size.
bool low_level_formula_fails(Arguments arguments) {
  const bool forgets = !arguments[arguments.size() - 2].isNone() || !arguments.back().isNone();
  return (forgets && wants_gradient(arguments)) || wants_tangent(arguments);
}

// PyTorch's formula saves the mask, which is the fourth argument.
void take_over_top_level_mask(c10::IValue* arguments) {
  const Arguments operands(arguments, 3);
  if (arguments[3].isTensor() && wants_gradient(operands) && has_kernels_for(operands[0].toTensor())) {
    take_over_mask(arguments[3], operands, /*may_pack=*/true);
  }
}

struct Override {
  std::string name;
  bool (*stock_fails)(Arguments);
  void (*prepare)(c10::IValue* arguments) = nullptr;
};

class DerivativeRouter final : public c10::OperatorKernel {
 public:
  DerivativeRouter(const Override& override, c10::DispatchKey key)
      : override_(override),
        stock_(find("aten::" + override.name).getComputedKernelForDispatchKey(key)),
        ours_(find("sdpa_memeff::derive" + override.name)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    if (override_.prepare) override_.prepare(&(*stack)[stack->size() - count]);
    const Arguments arguments = torch::jit::last(*stack, count);
    // The first argument is the query or the output's gradient.
    if (is_enabled() && override_.stock_fails(arguments) && any_tensor(arguments.slice(0, 1), has_kernels_for)) {
      ours_.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
    } else {
      stock_.callBoxed(op, keys, stack);
    }
  }

 private:
  static c10::OperatorHandle find(const std::string& name) {
    return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  }

  Override override_;
  c10::SafeKernelFunction stock_;
  c10::OperatorHandle ours_;
};

}  // namespace

void override_derivatives(torch::Library& library, c10::DispatchKey key) {
  // No formula supports forward mode, and the backward ops have none at all.
  for (const Override& override : {
           Override{"_scaled_dot_product_efficient_attention", wants_tangent, take_over_top_level_mask},
           Override{"_scaled_dot_product_efficient_attention_backward", wants_any_derivative},
           Override{"_efficient_attention_forward", low_level_formula_fails},
           Override{"_efficient_attention_backward", wants_any_derivative},
       }) {
    library.impl(override.name.c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<DerivativeRouter>(override, key)));
  }
}

}  // namespace sdpa_memeff::ops
