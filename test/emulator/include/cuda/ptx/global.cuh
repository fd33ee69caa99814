// The host twin of aten_ext/cuda/ptx/global.cuh.
#pragma once

#include "cuda/ptx/common.cuh"

namespace sdpa_memeff::ptx {

void acquire_at_least(const int* flag, int value);
void release(int* flag, int value);
void release_adding(int* flag, int amount);
inline int take_ticket(int* counter) { return atomicAdd(counter, 1); }
inline void fence_async_global() {}

void reduce_add(float* to, float term);
void reduce_add(float* to, float a, float b, float c, float d);

inline void prefetch(const void*) {}

void wait_for_previous_kernel();
inline void let_next_kernel_start() {}

}  // namespace sdpa_memeff::ptx
