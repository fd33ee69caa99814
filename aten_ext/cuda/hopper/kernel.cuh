// What the forward and the backward kernel do alike to get going.
#pragma once

#include "cuda/hopper/args.h"
#include "cuda/launch.cuh"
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

// Calls function.template operator()<dtype, common>(), instantiating only the dtypes and forms that the variant has.
template <const auto& kTable, int kVariant, class Args, class Function>
void with_type_and_form(const Args& args, Function function) {
  with_dtype(args.params.problem.dtype, [&]<DType kType>() {
    if constexpr (size_of(kType) == plan::element_bytes(kTable[kVariant].features)) {
      cuda::with_form<kTable[kVariant].has_common_form()>(
          args.plan.common, [&]<bool kCommon>() { function.template operator()<kType, kCommon>(); });
    }
  });
}

}  // namespace sdpa_memeff::hopper
