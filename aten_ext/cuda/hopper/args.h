// What the Hopper kernels are launched with.
#pragma once

#include "core/params.h"
#include "cuda/hopper/tensor_map.h"
#include "cuda/passes/grad_accum.h"
#include "cuda/passes/merge.h"
#include "cuda/passes/row_stats.h"
#include "cuda/tile/summary.h"
#include "plan/hopper_plan.h"

namespace sdpa_memeff::hopper {

// What both passes read.
struct Inputs {
  TensorMap query;
  TensorMap key;
  TensorMap value;
  TensorMap bias;  // A box of one row when the queries share it.
  tile::Summaries summaries;
  passes::WorkList work;
  int* next_item;     // Starts at 0; for a dynamic schedule.
  const int* pieces;  // Of fp32 inputs, where the GPU chose between fp16x2 and bf16x3.
};

struct ForwardArgs {
  Inputs inputs;
  TensorMap out;  // A box of one warp's rows, for Epilogue::staged.
  ForwardParams params;
  plan::HopperForward plan;
  passes::PartialOutputs partial;  // For Epilogue::split_k.
  passes::RowStats refined;        // For Epilogue::lse_low.
};

struct BackwardArgs {
  Inputs inputs;
  TensorMap grad_out;
  TensorMap grad_bias;
  BackwardParams params;
  plan::HopperBackward plan;
  passes::RowStats stats;
  passes::GradAccum grad_query_sum;  // Unscaled.
  float* block_sums;  // For DqMode::block_sum: [block, head of an item, query tile], as the warps hold it.
  passes::DqSemaphore* dq_semaphores;  // [tile of `stats`, slice]
  passes::GradAccum grad_bias_sum;     // A matrix [key, query] for each sample and head that the gradient has.
  passes::PartialGrads partial;
};

// Each variant's file instantiates one of these.
template <int kVariant>
void launch_forward(const ForwardArgs& args, const cuda::Context& context);

template <int kVariant>
void launch_backward(const BackwardArgs& args, const cuda::Context& context);

}  // namespace sdpa_memeff::hopper
