#include "cuda/launch.cuh"

#include <stdexcept>
#include <string>

namespace sdpa_memeff::cuda {
namespace {

// Devices past the 64th are never members, which only costs them time.
uint64_t current_device_bit() {
  int device;
  check(cudaGetDevice(&device), "finding the current device");
  return device < 64 ? uint64_t{1} << device : 0;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next caller of the runtime would be blamed.
  throw std::runtime_error(std::string("sdpa_memeff: ") + action + " failed: " + cudaGetErrorString(status));
}

unsigned grid_size(const Launch& shape) {
  if (shape.blocks > INT32_MAX) throw std::runtime_error("sdpa_memeff: the call needs more than 2^31 - 1 blocks");
  return static_cast<unsigned>(shape.blocks);
}

bool DeviceSet::has_current() const { return __atomic_load_n(&members_, __ATOMIC_ACQUIRE) & current_device_bit(); }

void DeviceSet::add_current() { __atomic_fetch_or(&members_, current_device_bit(), __ATOMIC_RELEASE); }

}  // namespace sdpa_memeff::cuda
