// The CUDA back end's front door: it executes a plan, and chooses nothing. It includes no torch or CUDA header, and
// never waits for the GPU.
//
// Every RowView starts on kRowAlignment bytes, and its strides and its channel count are multiples of that many bytes.
// An input's batch and head strides may be 0; its row stride only when it has one row. Where grad_bias has aligned
// rows, each row's padding up to the next 16 bytes may be overwritten. CUDA errors are thrown as std::runtime_error.
#pragma once

#include "cuda/context.h"
#include "plan/plan.h"

namespace sdpa_memeff::cuda {

// Whether this build has kernels that run on such a device.
bool has_kernels_for(const Device& device);

void run(const plan::ForwardPlan& plan, const ForwardParams& params, const Context& context);
void run(const plan::BackwardPlan& plan, const BackwardParams& params, const Context& context);

}  // namespace sdpa_memeff::cuda
