// What the Hopper kernels are launched with.
#pragma once

#include "core/params.h"
#include "cuda/hopper/tensor_map.h"
#include "cuda/prepare/merge.h"
#include "cuda/prepare/pieces.h"
#include "cuda/prepare/row_stats.h"
#include "cuda/prepare/strips.h"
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
  int* next_item;     // Starts at 0; for a dynamic schedule.
  bool coarse;        // See Products.
  const int* pieces;  // Of fp32 inputs, where the GPU chose between quick and exact ones.
};

struct ForwardCuts {
  prepare::Cut tensors[2];  // K and V.
};

struct ForwardArgs {
  Inputs inputs;
  TensorMap out;  // A box of one warp's rows, if the plan stages the output.
  ForwardParams params;
  plan::HopperForward plan;
  prepare::PartialOutputs partial;  // With key splits, these take the place of the results.
  ForwardCuts cuts;                 // If the plan has the kernel cut its own pieces.
  prepare::RowStats replay;         // If given, the only result is its `residual`.
};

struct BackwardArgs {
  Inputs inputs;
  TensorMap grad_out;
  TensorMap grad_bias;
  BackwardParams params;
  plan::HopperBackward plan;
  prepare::RowStats stats;
  prepare::Strips grad_query_sum;  // Unscaled.
  void* own_grad_query;            // Or one for each block: [block, head of an item, query tile], as the warps hold it.
  prepare::Strips grad_bias_sum;   // A matrix [key, query] for each sample and head that the gradient has.
  int* grad_query_turns;           // [batch, head, query tile, slice]: the key tiles that an ordered sum is past.
  prepare::PartialGrads partial;
};

// Each variant's file instantiates one of these.
template <int kVariant>
void launch_forward(const ForwardArgs& args, const cuda::Context& context);

template <int kVariant>
void launch_backward(const BackwardArgs& args, const cuda::Context& context);

}  // namespace sdpa_memeff::hopper
