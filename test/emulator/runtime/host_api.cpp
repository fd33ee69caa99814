// The CUDA runtime's host functions.
#include <cuda.h>

#include <cstdio>
#include <stdexcept>
#include <utility>

#include "runtime/machine.h"

namespace sdpa_memeff::emulator {
namespace {

constexpr int kDefaultSharedMemory = 48 * 1024;

cudaError_t last_error = cudaSuccess;
std::string last_report;
std::map<const void*, int> reserved_shared_memory;
std::map<const char*, size_t> allocations;

cudaError_t report(cudaError_t error, std::string text) {
  last_report = std::move(text);
  return last_error = error;
}

}  // namespace

const void* allocation_at(const void* address) {
  auto next = allocations.upper_bound(static_cast<const char*>(address));
  if (next == allocations.begin()) return nullptr;
  const auto [start, bytes] = *--next;
  return address < start + bytes ? start : nullptr;
}

void configure(int compute_capability, int multiprocessors, unsigned schedule) {
  static const std::map<int, int> kKilobytes = {{80, 163}, {86, 99}, {89, 99}, {90, 227}, {100, 227}, {120, 99}};
  if (!kKilobytes.contains(compute_capability)) throw std::invalid_argument(format("no sm%d", compute_capability));
  machine.device = {compute_capability, multiprocessors, kKilobytes.at(compute_capability) * 1024};
  machine.schedule = schedule;
}

void print_launched_kernels() {
  for (const auto& [kernel, bytes] : reserved_shared_memory) std::printf("launched %016lx\n", uintptr_t(kernel));
}

cudaError_t reserve_shared_memory(const void* kernel, int bytes) {
  if (bytes > machine.device.shared_memory) {
    return report(cudaErrorInvalidValue,
                  format("%d bytes is more than the device's %d", bytes, machine.device.shared_memory));
  }
  reserved_shared_memory[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const Kernel& kernel) {
  const int blocks = config.gridDim.x, threads = config.blockDim.x, shared_bytes = config.dynamicSmemBytes;
  const int reserved = reserved_shared_memory.try_emplace(kernel.address, kDefaultSharedMemory).first->second;
  const int limit = smaller(reserved, machine.device.shared_memory);
  const bool flat = config.gridDim.y * config.gridDim.z * config.blockDim.y * config.blockDim.z == 1;
  if (!flat || blocks < 1 || threads < 1 || threads > 1024 || shared_bytes > limit) {
    return report(cudaErrorInvalidValue,
                  format("cannot run %d blocks of %d threads with %d of %d bytes of shared memory", blocks, threads,
                         shared_bytes, limit));
  }
  const bool starts_early = config.numAttrs && config.attrs->val.programmaticStreamSerializationAllowed;
  const std::string failure = run_grid(kernel, blocks, threads, shared_bytes, starts_early);
  return failure.empty() ? cudaSuccess
                         : report(cudaErrorLaunchFailure, failure + "\n  in " + function_at(kernel.address));
}

}  // namespace sdpa_memeff::emulator

using namespace sdpa_memeff::emulator;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorString(cudaError_t status) { return status == cudaSuccess ? "no error" : last_report.c_str(); }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const auto [capability, multiprocessors, shared_memory] = machine.device;
  const int values[] = {capability / 10, capability % 10, multiprocessors, shared_memory};
  *value = values[attribute];
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  if (posix_memalign(pointer, 256, bytes)) return report(cudaErrorMemoryAllocation, "out of memory");
  allocations[static_cast<char*>(*pointer)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  allocations.erase(static_cast<char*>(pointer));
  std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t) {
  std::memset(to, byte, bytes);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  const bool found = std::strcmp(symbol, "cuTensorMapEncodeTiled") == 0;
  *function = found ? reinterpret_cast<void*>(cuTensorMapEncodeTiled) : nullptr;
  if (result) *result = found ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}
