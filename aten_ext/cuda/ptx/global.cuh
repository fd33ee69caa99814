// Synchronisation and reductions between blocks, and between one kernel and the next.
#pragma once

#include "cuda/ptx/common.cuh"

namespace sdpa_memeff::ptx {

// Spins until other blocks have released `value` or more, and traps rather than hang the GPU. The limit is some minutes
// of polls, and not a time, so that a block which is preempted or held in a debugger does not use it up.
SDPA_DEVICE void acquire_at_least(const int* flag, int value) {
  constexpr int kMostPolls = 1 << 29;
#pragma unroll 1
  for (int polls = 0; polls < kMostPolls; ++polls) {
    int seen;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
    if (seen >= value) return;
  }
  __trap();
}

SDPA_DEVICE void release(int* flag, int value) {
  asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

SDPA_DEVICE void release_adding(int* flag, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(flag), "r"(amount) : "memory");
}

// Counts, and returns the count before. It releases what this thread has seen, and acquires what earlier takers had.
SDPA_DEVICE int take_ticket(int* counter) {
  int ticket;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(ticket) : "l"(counter) : "memory");
  return ticket;
}

// Orders this thread's ordinary accesses to global memory with those of its bulk copies.
SDPA_DEVICE void fence_async_global() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

SDPA_DEVICE void reduce_add(float* to, float term) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(term) : "memory");
}

// Atomic for each element; the address is aligned to the vector. sm90 and later.
SDPA_DEVICE void reduce_add(float* to, float a, float b, float c, float d) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(a), "f"(b), "f"(c), "f"(d) : "memory");
}

// Asks for the sector at this address to be brought to the L1 cache.
SDPA_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// A kernel launched with programmatic serialisation may start before the previous one has ended, and must call this
// before it touches global memory. Both do nothing before sm90.
SDPA_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

SDPA_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace sdpa_memeff::ptx
