// The host twin of aten_ext/cuda/ptx/common.cuh.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define SDPA_DEVICE inline

namespace sdpa_memeff::ptx {

unsigned char* dynamic_shared_memory();
inline unsigned char* unclustered_shared_memory() { return dynamic_shared_memory(); }
uint32_t shared_address(const void* pointer);

inline void pin(float&) {}
inline void pin(uint32_t&) {}

}  // namespace sdpa_memeff::ptx
