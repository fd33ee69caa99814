// Launches a kernel on a one-dimensional grid, and turns CUDA errors into exceptions.
//
// Every kernel's file includes this, so what needs the standard library is in launch.cpp: <string> and its like would
// double the time that each takes to compile.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "cuda/context.h"

namespace sdpa_memeff::cuda {

void check(cudaError_t status, const char* action);

struct Launch {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int most_shared_bytes = shared_bytes;  // The same in every launch of one kernel.
  // The kernel calls ptx::wait_for_previous_kernel(), so its launch and prologue may overlap its predecessor.
  bool starts_early = false;
};

// Throws if the grid is too large.
unsigned grid_size(const Launch& shape);

// A set of devices that several threads may use.
class DeviceSet {
 public:
  bool has_current() const;
  void add_current();

 private:
  uint64_t members_ = 0;
};

template <auto kKernel, class Args>
void launch(const Launch& shape, const Args& args, void* stream) {
  static DeviceSet prepared;
  if (shape.shared_bytes > 48 * 1024 && !prepared.has_current()) {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shape.most_shared_bytes),
          "reserving shared memory");
    prepared.add_current();
  }
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid_size(shape));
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
