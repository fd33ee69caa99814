// What the forward and the backward kernel do alike to get going.
#pragma once

#include "cuda/hopper/args.h"
#include "cuda/ptx/global.cuh"
#include "cuda/ptx/tma.cuh"

namespace sdpa_memeff::hopper {

SDPA_DEVICE void prefetch(const TensorMap& map) {
  ptx::prefetch_tensor_map(map.map);
  if (map.has_tail()) ptx::prefetch_tensor_map(map.tail);
}

// Everything before the wait overlaps the end of the previous kernel.
template <class Block, class Args>
SDPA_DEVICE void start_block(Block& block, const Args& args) {
  ptx::let_next_kernel_start();
  if (threadIdx.x == 0) {
    prefetch(args.inputs.query);
    prefetch(args.inputs.key);
    prefetch(args.inputs.value);
    block.init(args);
  }
  block.clear_unloaded(args);
  ptx::fence_async_shared();
  __syncthreads();
  ptx::wait_for_previous_kernel();
}

// Calls function.template operator()<dtype>(), instantiating only the dtypes that such a variant serves.
template <plan::Scores kScores, class Function>
void with_input_type(DType dtype, Function function) {
  if constexpr (kScores == plan::Scores::fp32) {
    function.template operator()<DType::f32>();
  } else if (dtype == DType::f16) {
    function.template operator()<DType::f16>();
  } else {
    function.template operator()<DType::bf16>();
  }
}

}  // namespace sdpa_memeff::hopper
