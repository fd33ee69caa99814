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
template <plan::Features kFeatures, class Function>
void with_input_type(DType dtype, Function function) {
  with_dtype(dtype, [&]<DType kType>() {
    if constexpr (size_of(kType) == plan::element_bytes(kFeatures)) function.template operator()<kType>();
  });
}

}  // namespace sdpa_memeff::hopper
