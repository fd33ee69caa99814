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
[[noreturn]] void refuse(const char* reason);

struct Launch {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  // The kernel calls ptx::wait_for_previous_kernel(), so its launch and prologue may overlap its predecessor.
  bool starts_early = false;
};

// Throws if the grid is too large.
unsigned grid_size(const Launch& shape);

// The shared memory that one kernel has been allowed on each device. Several threads may use it.
class Allowance {
 public:
  // Calls raise(bytes) unless the current device allows that much already.
  void cover(int bytes, cudaError_t (*raise)(int));

 private:
  static constexpr int kDevices = 128;  // As many as torch can number.

  int bytes_[kDevices] = {};
};

template <auto kKernel, class Args>
void launch(const Launch& shape, const Args& args, void* stream) {
  static Allowance allowance;
  allowance.cover(shape.shared_bytes, [](int bytes) {
    return cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  });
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

// Calls function.template operator()<wanted>(), and instantiates it for true only if a variant has that form.
template <bool kExists, class Function>
void with_form(bool wanted, Function function) {
  wanted ? function.template operator()<kExists>() : function.template operator()<false>();
}

}  // namespace sdpa_memeff::cuda
