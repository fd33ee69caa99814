// What the CUDA back end needs from its host: a device, a stream, and scratch memory.
#pragma once

#include <cstddef>

#include "core/device.h"

namespace sdpa_memeff::cuda {

// Gives uninitialised device memory, aligned to 256 bytes, that stays valid for the work that this call queues.
class Allocator {
 public:
  virtual void* allocate(size_t bytes) = 0;

 protected:
  ~Allocator() = default;
};

struct Context {
  Device device;  // The current device, whose context is bound to this thread.
  void* stream;   // A cudaStream_t.
  Allocator* allocator;

  template <class T>
  T* scratch(size_t count) const {
    return static_cast<T*>(allocator->allocate(count * sizeof(T)));
  }
};

}  // namespace sdpa_memeff::cuda
