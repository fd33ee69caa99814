// The Hopper kernel family: runs a plan, with the passes that come before and after its kernel.
#pragma once

#include "plan/hopper_plan.h"

namespace sdpa_memeff::hopper {

void forward(const ForwardParams& params, const plan::HopperForward& plan, const cuda::Context& context);
void backward(const BackwardParams& params, const plan::HopperBackward& plan, const cuda::Context& context);

}  // namespace sdpa_memeff::hopper
