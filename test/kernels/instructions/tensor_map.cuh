// Tensor maps for the tests.
#pragma once

#include <array>

#include "cuda/ptx/tma.cuh"
#include "instructions/harness.cuh"

namespace sdpa_memeff::check {

struct MapShape {
  std::array<cuuint64_t, 4> sizes;    // Innermost first.
  std::array<cuuint64_t, 3> strides;  // In bytes.
  std::array<cuuint32_t, 4> box;
  int swizzle;  // In bytes; 0 for none.
};

template <class T>
CUtensorMap make_map(T* base, const MapShape& shape) {
  void* encode = nullptr;
  cuda::check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault, nullptr),
              "finding the driver");
  const cuuint32_t element_strides[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(
      &map, sizeof(T) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32, 4, base,
      shape.sizes.data(), shape.strides.data(), shape.box.data(), element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE,
      static_cast<CUtensorMapSwizzle>(smaller(shape.swizzle / 32, 3)), CU_TENSOR_MAP_L2_PROMOTION_NONE,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("the driver refused a tensor map");
  return map;
}

// One thread sets up a barrier for one arrival, which every thread and the TMA may then use.
SDPA_DEVICE ptx::MBarrier& make_barrier(int offset) {
  ptx::MBarrier& barrier = *shared<ptx::MBarrier>(offset);
  if (threadIdx.x == 0) ptx::mbarrier_init(barrier, 1);
  ptx::fence_async_shared();
  __syncthreads();
  return barrier;
}

}  // namespace sdpa_memeff::check
