// The host twin of aten_ext/cuda/ptx/barrier.cuh.
#pragma once

#include "cuda/ptx/common.cuh"

namespace sdpa_memeff::ptx {

inline bool elect_one() {
  __syncwarp();
  return threadIdx.x % 32 == 0;
}

void named_barrier_sync(int id, int threads);
void named_barrier_arrive(int id, int threads);

struct MBarrier {
  uint64_t state;
};

void mbarrier_init(MBarrier& barrier, int arrivals);
void mbarrier_arrive(MBarrier& barrier);
void mbarrier_arrive_expecting(MBarrier& barrier, uint32_t bytes);
void mbarrier_wait(MBarrier& barrier, uint32_t parity);

void fence_async_shared();

void set_registers(int registers);

template <int kRegisters>
void shrink_registers() {
  set_registers(kRegisters);
}

template <int kRegisters>
void grow_registers() {
  set_registers(kRegisters);
}

}  // namespace sdpa_memeff::ptx
