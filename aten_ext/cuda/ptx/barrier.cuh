// Synchronisation inside a block: named barriers, mbarriers, and the hand-over of registers (sm90a).
#pragma once

#include "cuda/ptx/common.cuh"

namespace sdpa_memeff::ptx {

// True in one lane, the same each time; the whole warp must call this. Unlike a test of the lane index, it tells the
// compiler that one thread runs the branch, so TMA instructions there need no loop over the lanes. sm90 and later.
SDPA_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred leader; elect.sync _|leader, 0xffffffff; selp.b32 %0, 1, 0, leader; }" : "=r"(elected));
  return elected;
}

// Barrier `id` (0 is __syncthreads) completes when `threads` threads have arrived or are waiting.
SDPA_DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

SDPA_DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Lives in shared memory. A phase completes when `arrivals` arrivals and all the expected bytes have come.
struct MBarrier {
  uint64_t state;
};

SDPA_DEVICE void mbarrier_init(MBarrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

SDPA_DEVICE void mbarrier_arrive(MBarrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

SDPA_DEVICE void mbarrier_arrive_expecting(MBarrier& barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}

// Returns once the phase in progress has the other parity, so on a fresh barrier parity 1 does not block.
SDPA_DEVICE void mbarrier_wait(MBarrier& barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
}

// Orders this thread's ordinary accesses to shared memory before later ones by TMA or wgmma.
SDPA_DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A whole warpgroup gives registers back to the block's pool, or waits to take them from it.
template <int kRegisters>
SDPA_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
SDPA_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace sdpa_memeff::ptx
