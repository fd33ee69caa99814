// The portable kernel family: mma.sync and cp.async, for sm80 and later. It has every feature, and its gradients always
// repeat bit for bit.
#pragma once

#include "cuda/context.h"
#include "plan/plan.h"

namespace sdpa_memeff::portable {

void run(const plan::PortableForward& plan, const ForwardParams& params, const cuda::Context& context);
void run(const plan::Decode& plan, const ForwardParams& params, const cuda::Context& context);
void run(const plan::PortableBackward& plan, const BackwardParams& params, const cuda::Context& context);
void run(const plan::ShortBackward& plan, const BackwardParams& params, const cuda::Context& context);

}  // namespace sdpa_memeff::portable
