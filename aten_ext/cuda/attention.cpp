#include "cuda/attention.h"

#include <algorithm>
#include <array>

#include "cuda/hopper/attention.h"
#include "cuda/portable/attention.h"
#include "cuda/portable/few_keys.h"

namespace sdpa_memeff::cuda {
namespace {

#ifdef SDPA_MEMEFF_ARCHITECTURES
constexpr std::array kArchitectures{SDPA_MEMEFF_ARCHITECTURES};
#else
constexpr std::array kArchitectures{80, 90, 120};  // The emulator stands in for any of them.
#endif

constexpr bool kHasHopper = std::ranges::count(kArchitectures, 90) != 0;

bool uses_hopper(const Device& device, const Settings& settings) {
  return kHasHopper && device.compute_capability == 90 && !settings.force_portable;
}

}  // namespace

bool has_kernels_for(const Device& device) {
  // Machine code runs on later minor versions of its own major version.
  return std::ranges::any_of(kArchitectures, [&](int built) {
    return built / 10 == device.compute_capability / 10 && built <= device.compute_capability;
  });
}

void forward(const ForwardParams& params, const Context& context) {
  if (portable::has_few_keys(params.problem)) return portable::forward_with_few_keys(params, context);
  if constexpr (kHasHopper) {
    if (uses_hopper(context.device, context.settings)) {
      const auto plan = plan::plan_hopper_forward(params.problem, static_cast<bool>(params.logsumexp), context.device);
      if (plan) return hopper::forward(params, *plan, context);
    }
  }
  portable::forward(params, context);
}

void backward(const BackwardParams& params, const Context& context) {
  BackwardParams left = params;  // For the portable family.
  if constexpr (kHasHopper) {
    if (uses_hopper(context.device, context.settings)) {
      if (const auto plan = plan::plan_hopper_backward(params, context.device, context.settings.deterministic)) {
        if (plan->bias_grad != plan::BiasGrad::left) return hopper::backward(params, *plan, context);
        BackwardParams without_bias = params;
        without_bias.grad_bias = {};
        if (params.grad_query || params.grad_key || params.grad_value) hopper::backward(without_bias, *plan, context);
        left.grad_query = left.grad_key = left.grad_value = {};
      }
    }
  }
  portable::backward(left, context);
}

Description describe(const Problem& problem, bool keeps_logsumexp, const Device& device, const Settings& settings) {
  if (portable::has_few_keys(problem)) return {"portable", 16, round_up(problem.keys, 16), 1};
  const auto plan =
      uses_hopper(device, settings) ? plan::plan_hopper_forward(problem, keeps_logsumexp, device) : std::nullopt;
  if (!plan) return portable::describe(problem, device, settings);
  const plan::ForwardVariant& variant = plan::kForwardVariants[plan->variant];
  return {"hopper", variant.query_tile(), variant.key_tile, plan->key_splits};
}

}  // namespace sdpa_memeff::cuda
