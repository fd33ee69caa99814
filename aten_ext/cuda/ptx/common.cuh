// Shared-memory addresses and compiler fences, for the wrappers in this folder.
//
// This folder holds the project's only inline assembly. Each header has a twin of the same name in test/emulator.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define SDPA_DEVICE __device__ __forceinline__

namespace sdpa_memeff::ptx {

// The block's dynamic shared memory, aligned to 1024 bytes, which is the period of the 128-byte swizzle.
SDPA_DEVICE unsigned char* dynamic_shared_memory() {
  extern __shared__ __align__(1024) unsigned char memory[];
  return memory;
}

// The same as a constant, for an sm90 kernel with no cluster and no static shared memory, which must check that the two
// agree. An address otherwise holds the block's rank in its cluster, and so takes a register or a slow read.
SDPA_DEVICE unsigned char* unclustered_shared_memory() {
  return static_cast<unsigned char*>(__cvta_shared_to_generic(1024));  // CUDA reserves what comes before.
}

SDPA_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Keeps the compiler from moving this register's reads and writes across the neighbouring volatile instructions.
SDPA_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
SDPA_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

}  // namespace sdpa_memeff::ptx
