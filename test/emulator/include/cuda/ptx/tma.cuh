// The host twin of aten_ext/cuda/ptx/tma.cuh.
#pragma once

#include <cuda.h>

#include "cuda/ptx/barrier.cuh"

namespace sdpa_memeff::ptx {

inline void prefetch_tensor_map(const CUtensorMap&) {}

void tma_load(uint32_t to, const CUtensorMap& map, int x, int y, int z, int w, MBarrier& done);
void tma_store(const CUtensorMap& map, int x, int y, int z, int w, uint32_t from);
void bulk_load(uint32_t to, const void* from, uint32_t bytes, MBarrier& done);
void bulk_reduce_add(float* to, uint32_t from, uint32_t bytes);

void bulk_commit();
void bulk_wait_read(int pending);
void bulk_wait(int pending);

template <int kPending>
void bulk_wait_read() {
  bulk_wait_read(kPending);
}

template <int kPending>
void bulk_wait() {
  bulk_wait(kPending);
}

}  // namespace sdpa_memeff::ptx
