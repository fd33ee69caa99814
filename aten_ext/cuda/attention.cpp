#include "cuda/attention.h"

#include <algorithm>
#include <array>

#include "cuda/hopper/attention.h"
#include "cuda/portable/attention.h"
#include "cuda/prepare/overlong.h"

namespace sdpa_memeff::cuda {
namespace {

#ifdef SDPA_MEMEFF_ARCHITECTURES
constexpr std::array kArchitectures{SDPA_MEMEFF_ARCHITECTURES};
#else
constexpr std::array kArchitectures{80, 90, 120};  // The emulator stands in for any of them.
#endif

constexpr bool kHasHopper = std::ranges::count(kArchitectures, 90) != 0;

bool uses_hopper(const Problem& problem, bool trains, const Device& device, const Settings& settings) {
  if (!kHasHopper || device.compute_capability != 90 || settings.force_portable) return false;
  return problem.dtype != DType::f32 || settings.force_tiles || !portable::stays_portable_in_fp32(problem, trains);
}

std::optional<portable::StripForwardPlan> strips_for(const Problem& problem, bool trains, const Device& device,
                                                     const Settings& settings) {
  return settings.force_tiles ? std::nullopt : portable::plan_strip_forward(problem, trains, device);
}

// cuBLAS keeps small products in fp32 even where TF32 is allowed, and they would gain us little. The batch has no say,
// because vmap may give the two passes different ones.
Context with_precision_for(const Problem& problem, Context context) {
  context.settings.allow_tf32 &=
      smaller(problem.queries, problem.keys) >= 256 && smaller(problem.head_dim, problem.value_dim) >= 32;
  return context;
}

void run_forward(const ForwardParams& params, const Context& context) {
  const bool trains = static_cast<bool>(params.logsumexp);
  if (const auto plan = strips_for(params.problem, trains, context.device, context.settings)) {
    return portable::forward(params, *plan, context);
  }
  if constexpr (kHasHopper) {
    if (uses_hopper(params.problem, trains, context.device, context.settings)) {
      const auto plan = plan::plan_hopper_forward(params.problem, trains, context.device);
      if (plan) return hopper::forward(params, *plan, context);
    }
  }
  portable::forward(params, context);
}

void run_backward(const BackwardParams& params, const Context& context) {
  if (!context.settings.force_tiles) {
    if (const auto plan = portable::plan_short_backward(params, context.device)) {
      return portable::backward(params, *plan, context);
    }
  }
  if constexpr (kHasHopper) {
    if (uses_hopper(params.problem, /*trains=*/true, context.device, context.settings)) {
      if (const auto plan = plan::plan_hopper_backward(params, context.device, context.settings.deterministic)) {
        if (plan->bias_grad != plan::BiasGrad::left) return hopper::backward(params, *plan, context);
        BackwardParams without_bias = params;
        without_bias.grad_bias = {};
        if (params.grad_query || params.grad_key || params.grad_value) hopper::backward(without_bias, *plan, context);
        BackwardParams only_bias = params;
        only_bias.grad_query = only_bias.grad_key = only_bias.grad_value = {};
        return portable::backward(only_bias, /*resums=*/params.problem.dtype == DType::f32, context);
      }
    }
  }
  portable::backward(params, /*resums=*/false, context);
}

}  // namespace

bool has_kernels_for(const Device& device) {
  // Machine code runs on later minor versions of its own major version.
  return std::ranges::any_of(kArchitectures, [&](int built) {
    return built / 10 == device.compute_capability / 10 && built <= device.compute_capability;
  });
}

void forward(const ForwardParams& params, const Context& context) {
  run_forward(params, with_precision_for(params.problem, context));
  if (params.problem.packing.unverified) prepare::mark_overlong_sequences(params, context);
}

void backward(const BackwardParams& params, const Context& context) {
  run_backward(params, with_precision_for(params.problem, context));
}

Description describe(const Problem& problem, bool keeps_logsumexp, const Device& device, const Settings& settings) {
  if (const auto plan = strips_for(problem, keeps_logsumexp, device, settings)) {
    return {"portable", portable::kStrip, portable::kStrip, plan->grid.splits};
  }
  const auto plan = uses_hopper(problem, keeps_logsumexp, device, settings)
                        ? plan::plan_hopper_forward(problem, keeps_logsumexp, device)
                        : std::nullopt;
  if (!plan) return portable::describe(problem, device, settings);
  const plan::ForwardVariant& variant = plan::kForwardVariants[plan->variant];
  return {"hopper", variant.query_tile(), variant.key_tile, plan->key_splits};
}

}  // namespace sdpa_memeff::cuda
