// The Hopper kernel family: runs a plan, with the passes that come before and after its kernel.
#pragma once

#include "cuda/context.h"
#include "plan/plan.h"

namespace sdpa_memeff::hopper {

void run(const plan::HopperForward& plan, const ForwardParams& params, const cuda::Context& context);
void run(const plan::HopperBackward& plan, const std::optional<plan::HopperForward>& refine_lse,
         const BackwardParams& params, const cuda::Context& context);

}  // namespace sdpa_memeff::hopper
