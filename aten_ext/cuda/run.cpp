#include "cuda/run.h"

#include <algorithm>
#include <array>

#include "cuda/hopper/run.h"
#include "cuda/passes/finish_packed.h"
#include "cuda/portable/run.h"

namespace sdpa_memeff::cuda {
namespace {

#ifdef SDPA_MEMEFF_ARCHITECTURES
constexpr std::array kArchitectures{SDPA_MEMEFF_ARCHITECTURES};
#else
constexpr std::array kArchitectures{80, 90, 120};  // The emulator stands in for any of them.
#endif

constexpr bool kHasHopper = std::ranges::count(kArchitectures, 90) != 0;

template <class Plan>
void run_kernel(const Plan& plan, const ForwardParams& params, const Context& context) {
  if constexpr (!std::is_same_v<Plan, plan::HopperForward>) {
    portable::run(plan, params, context);
  } else if constexpr (kHasHopper) {  // Or has_kernels_for() has turned the device away.
    hopper::run(plan, params, context);
  }
}

}  // namespace

bool has_kernels_for(const Device& device) {
  // Machine code runs on later minor versions of its own major version.
  return std::ranges::any_of(kArchitectures, [&](int built) {
    return built / 10 == device.compute_capability / 10 && built <= device.compute_capability;
  });
}

void run(const plan::ForwardPlan& plan, const ForwardParams& params, const Context& context) {
  std::visit([&](const auto& kernel) { run_kernel(kernel, params, context); }, plan);
  if (params.problem.varlen) passes::finish_packed(params, context);
}

void run(const plan::BackwardPlan& plan, const BackwardParams& params, const Context& context) {
  if (plan.short_backward) portable::run(*plan.short_backward, params, context);
  if constexpr (kHasHopper) {
    if (plan.hopper) hopper::run(*plan.hopper, plan.hopper_refine_lse, params, context);
  }
  if (plan.portable) portable::run(*plan.portable, params, context);
  if (params.problem.varlen) passes::finish_packed(params, context);
}

}  // namespace sdpa_memeff::cuda
