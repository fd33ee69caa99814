// Copies from global to shared memory that run behind the thread that starts them (cp.async), for sm80 and later.
#pragma once

#include "cuda/ptx/common.cuh"

namespace sdpa_memeff::ptx {

// Copies the first `bytes` of 16 aligned bytes to a shared address, and writes zeros for the rest, which it never
// reads.
SDPA_DEVICE void copy_async_part(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

SDPA_DEVICE void copy_async(uint32_t to, const void* from, bool exists) { copy_async_part(to, from, exists ? 16 : 0); }

// Returns once all of this thread's copies have landed. Other threads may read them after a barrier.
SDPA_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The same in groups: end_copy_group() ends one, which may be empty, and this waits for all but the latest.
SDPA_DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
SDPA_DEVICE void wait_for_earlier_groups() { asm volatile("cp.async.wait_group 1;" ::: "memory"); }

}  // namespace sdpa_memeff::ptx
