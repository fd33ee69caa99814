// One meta tensor among its arguments sends an op to its meta kernel, which would return uninitialised memory on the
// device of a real query.
#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/arguments.h"
#include "ops/switch.h"

namespace sdpa_memeff::ops {
namespace {

// A shape-only call may still have its offsets and its seed on the CPU. Fake tensors check their own devices.
bool mixes_meta_and_real(Arguments arguments) {
  if (any_tensor(arguments, [](const at::Tensor& t) { return t.key_set().has(c10::DispatchKey::Python); }))
    return false;
  const auto is_real = [](const at::Tensor& t) { return !t.is_meta() && t.is_floating_point() && t.dim() > 0; };
  return any_tensor(arguments, is_real);
}

class MetaCheck final : public c10::OperatorKernel {
 public:
  explicit MetaCheck(const std::string& name)
      : meta_(c10::Dispatcher::singleton()
                  .findSchemaOrThrow(name.c_str(), "")
                  .getComputedKernelForDispatchKey(c10::DispatchKey::Meta)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    TORCH_CHECK(!mixes_meta_and_real(torch::jit::last(*stack, op.schema().arguments().size())),
                "sdpa_memeff: expected all tensors on one device, but only some are on meta");
    meta_.callBoxed(op, keys, stack);
  }

 private:
  c10::SafeKernelFunction meta_;
};

}  // namespace

void override_metas(torch::Library& library) {
  for (const char* name :
       {"aten::_scaled_dot_product_efficient_attention", "aten::_scaled_dot_product_efficient_attention_backward",
        "aten::_efficient_attention_forward", "aten::_efficient_attention_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<MetaCheck>(name)));
  }
}

}  // namespace sdpa_memeff::ops
