// What the CUDA back end needs from its host: a device, a stream, scratch memory, and the user's settings.
#pragma once

#include <cstddef>

namespace sdpa_memeff::cuda {

struct Device {
  int compute_capability;  // 90 for sm90.
  int multiprocessors;
  int shared_memory;  // Bytes that one block may opt in to.
};

struct Settings {
  bool deterministic = false;   // Gradients must repeat bit for bit.
  bool allow_tf32 = false;      // fp32 products may be as coarse as TF32.
  bool force_portable = false;  // Use the portable family on Hopper too.
  bool force_tiles = false;     // For tests: small calls run on the kernels meant for large ones.
};

// Gives uninitialised device memory, aligned to 256 bytes, that stays valid for the work that this call queues.
class Allocator {
 public:
  virtual void* allocate(size_t bytes) = 0;

 protected:
  ~Allocator() = default;
};

struct Context {
  Device device;  // The current device, whose context is bound to this thread.
  Settings settings;
  void* stream;  // A cudaStream_t.
  Allocator* allocator;

  template <class T>
  T* scratch(size_t count) const {
    return static_cast<T*>(allocator->allocate(count * sizeof(T)));
  }
};

}  // namespace sdpa_memeff::cuda
