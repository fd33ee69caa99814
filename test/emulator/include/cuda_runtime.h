// Stands in for the CUDA runtime. Device memory is host memory, and every call has finished when it returns.
#pragma once

#include <cstddef>
#include <cstdint>

#include "emulator/intrinsics.h"

#define __global__ __attribute__((abi_tag("kernel")))  // Lets a test find the kernels among the symbols.
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

#define CUDART_VERSION 13000

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorMemoryAllocation, cudaErrorLaunchFailure };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaLaunchAttributeID { cudaLaunchAttributeProgrammaticStreamSerialization };
enum cudaDriverEntryPointQueryResult { cudaDriverEntryPointSuccess, cudaDriverEntryPointSymbolNotFound };
enum cudaGetDriverEntryPointFlags { cudaEnableDefault };
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
};

using cudaStream_t = struct CUstream_st*;

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t status);  // The emulator's report on the latest failure.
cudaError_t cudaGetDevice(int* device);
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaDeviceSynchronize();
cudaError_t cudaMalloc(void** pointer, size_t bytes);
cudaError_t cudaFree(void* pointer);
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind);
cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t stream = nullptr);
cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* result = nullptr);

namespace sdpa_memeff::emulator {

// Chooses the GPU to imitate: 80, 86, 89, 90, 100 or 120. `schedule` seeds the order of blocks and warps.
void configure(int compute_capability, int multiprocessors, unsigned schedule = 0);

// Prints the address of each kernel launched so far, as `nm` shows it.
void print_launched_kernels();

// A kernel bound to its argument.
struct Kernel {
  const void* address;
  const void* argument;
  void (*call)(const Kernel&);
};

cudaError_t reserve_shared_memory(const void* kernel, int bytes);
cudaError_t launch(const cudaLaunchConfig_t& config, const Kernel& kernel);

}  // namespace sdpa_memeff::emulator

template <class Args>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Args), cudaFuncAttribute, int bytes) {
  return sdpa_memeff::emulator::reserve_shared_memory(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Args), const Args& args) {
  static_assert(sizeof(Args) <= 4096, "a kernel's parameters must fit in 4 KB");
  using sdpa_memeff::emulator::Kernel;
  const auto call = [](const Kernel& bound) {
    reinterpret_cast<void (*)(Args)>(bound.address)(*static_cast<const Args*>(bound.argument));
  };
  return sdpa_memeff::emulator::launch(*config, {reinterpret_cast<const void*>(kernel), &args, call});
}
