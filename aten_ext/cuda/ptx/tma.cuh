// The tensor memory accelerator (sm90): one thread moves a whole tile between global and shared memory.
#pragma once

#include <cuda.h>

#include "cuda/ptx/barrier.cuh"

namespace sdpa_memeff::ptx {

SDPA_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Loads the box at these coordinates, innermost first, with zeros outside the tensor. All its bytes count on `done`.
SDPA_DEVICE void tma_load(uint32_t to, const CUtensorMap& map, int x, int y, int z, int w, MBarrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(&done))
      : "memory");
}

// Stores the part of the box that lies inside the tensor. Joins this thread's open bulk group.
SDPA_DEVICE void tma_store(const CUtensorMap& map, int x, int y, int z, int w, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
               "r"(x), "r"(y), "r"(z), "r"(w), "r"(from)
               : "memory");
}

// Flat copies: both addresses and the size are multiples of 16 bytes.
SDPA_DEVICE void bulk_load(uint32_t to, const void* from, uint32_t bytes, MBarrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(shared_address(&done))
               : "memory");
}

SDPA_DEVICE void bulk_reduce_add(float* to, uint32_t from, uint32_t bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}

SDPA_DEVICE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// All but this thread's latest kPending groups have read their shared memory.
template <int kPending>
SDPA_DEVICE void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// All but this thread's latest kPending groups have written their global memory.
template <int kPending>
SDPA_DEVICE void bulk_wait() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace sdpa_memeff::ptx
