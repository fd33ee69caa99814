// Two ways to keep registers free during a walk.
//
// The compiler works out every address before the loop if it can, even those of branches that never run, and then
// spills to make room for them. Both functions hide from it that a value never changes.
#pragma once

#include "cuda/ptx/common.cuh"
#include "plan/portable_variants.h"

namespace sdpa_memeff::portable {

SDPA_DEVICE uint32_t fresh_thread_index() {
  uint32_t thread = threadIdx.x;
  ptx::pin(thread);
  return thread;
}

// Returns a value on which the whole block agrees: in a crowded kernel, its copy at the end of shared memory.
template <class C, class T>
SDPA_DEVICE const T& park(const T& value) {
  static_assert(sizeof(T) <= plan::kParkingBytes, "the value must fit the room set aside for it");
  if constexpr (C::kCrowded) {
    T* parked = reinterpret_cast<T*>(ptx::dynamic_shared_memory() + C::kSharedBytes - plan::kParkingBytes);
    if (threadIdx.x == 0) *parked = value;
    __syncthreads();
    return *parked;
  } else {
    return value;
  }
}

}  // namespace sdpa_memeff::portable
