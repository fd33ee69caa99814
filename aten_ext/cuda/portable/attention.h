// The portable kernel family: mma.sync and cp.async, for sm80 and later. It takes every call that cuda/attention.h
// allows, and its gradients always repeat bit for bit.
#pragma once

#include "cuda/attention.h"

namespace sdpa_memeff::portable {

void forward(const ForwardParams& params, const cuda::Context& context);
void backward(const BackwardParams& params, const cuda::Context& context);
cuda::Description describe(const Problem& problem, const cuda::Device& device, const cuda::Settings& settings);

}  // namespace sdpa_memeff::portable
