// The portable kernel family: mma.sync and cp.async, for sm80 and later. It takes every call that cuda/attention.h
// allows, and its gradients always repeat bit for bit.
#pragma once

#include "cuda/attention.h"
#include "plan/strip_plan.h"

namespace sdpa_memeff::portable {

void forward(const ForwardParams& params, const cuda::Context& context);
// With `resums`, a call with a bias makes up for a logsumexp whose scores were rounded differently, by another family.
void backward(const BackwardParams& params, bool resums, const cuda::Context& context);
cuda::Description describe(const Problem& problem, const cuda::Device& device, const cuda::Settings& settings);

// In strips, for the calls that have such a plan.
void forward(const ForwardParams& params, const StripForwardPlan& plan, const cuda::Context& context);
void backward(const BackwardParams& params, const ShortBackwardPlan& plan, const cuda::Context& context);

}  // namespace sdpa_memeff::portable
