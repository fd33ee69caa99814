// Launches a kernel on a one-dimensional grid, and turns CUDA errors into exceptions.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <stdexcept>
#include <string>

#include "cuda/context.h"

namespace sdpa_memeff::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next caller of the runtime would be blamed.
  throw std::runtime_error(std::string("sdpa_memeff: ") + action + " failed: " + cudaGetErrorString(status));
}

struct Launch {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  // The kernel calls ptx::wait_for_previous_kernel(), so its launch and prologue may overlap its predecessor.
  bool starts_early = false;
};

// Every launch of one kernel must ask for the same amount of shared memory.
template <auto kKernel, class Args>
void launch(const Launch& shape, const Args& args, void* stream) {
  if (shape.blocks > INT32_MAX) throw std::runtime_error("sdpa_memeff: the call needs more than 2^31 - 1 blocks");
  if (shape.shared_bytes > 48 * 1024) {
    static std::atomic<uint64_t> devices_prepared;
    int device;
    check(cudaGetDevice(&device), "finding the current device");
    const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
    if (!(devices_prepared & bit)) {
      check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.shared_bytes),
            "reserving shared memory");
      devices_prepared |= bit;
    }
  }
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks));
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = &early;
  config.numAttrs = shape.starts_early ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kKernel, args), "launching a kernel");
}

// For a kernel that calls ptx::wait_for_previous_kernel() before it touches global memory.
template <auto kKernel, class Args>
void launch_early(Launch shape, const Args& args, const Context& context) {
  shape.starts_early = context.device.compute_capability >= 90;
  launch<kKernel>(shape, args, context.stream);
}

inline void clear(void* memory, size_t bytes, const Context& context) {
  check(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(context.stream)), "clearing memory");
}

}  // namespace sdpa_memeff::cuda
