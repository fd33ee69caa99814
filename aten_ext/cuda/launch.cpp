#include "cuda/launch.cuh"

#include <mutex>
#include <stdexcept>
#include <string>

namespace sdpa_memeff::cuda {

void refuse(const char* reason) { throw std::runtime_error(std::string("sdpa_memeff: ") + reason); }

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next caller of the runtime would be blamed.
  throw std::runtime_error(std::string("sdpa_memeff: ") + action + " failed: " + cudaGetErrorString(status));
}

unsigned grid_size(const Launch& shape) {
  if (shape.blocks > INT32_MAX) refuse("the call needs more than 2^31 - 1 blocks");
  return static_cast<unsigned>(shape.blocks);
}

void Allowance::cover(int bytes, cudaError_t (*raise)(int)) {
  if (bytes <= 48 * 1024) return;  // Which every kernel has.
  int device;
  check(cudaGetDevice(&device), "finding the current device");
  if (device >= kDevices) throw std::runtime_error("sdpa_memeff: only the first 128 CUDA devices are supported");
  int& allowed = bytes_[device];
  if (__atomic_load_n(&allowed, __ATOMIC_ACQUIRE) >= bytes) return;

  static std::mutex mutex;  // Or a smaller request could undo a larger one.
  const std::lock_guard lock(mutex);
  if (allowed >= bytes) return;
  check(raise(bytes), "reserving shared memory");
  __atomic_store_n(&allowed, bytes, __ATOMIC_RELEASE);
}

}  // namespace sdpa_memeff::cuda
