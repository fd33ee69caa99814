// The host twin of aten_ext/cuda/ptx/async_copy.cuh.
#pragma once

#include "cuda/ptx/common.cuh"

namespace sdpa_memeff::ptx {

void copy_async_part(uint32_t to, const void* from, int bytes);
inline void copy_async(uint32_t to, const void* from, bool exists) { copy_async_part(to, from, exists ? 16 : 0); }
void wait_for_copies();
void end_copy_group();
void wait_for_earlier_groups();

}  // namespace sdpa_memeff::ptx
