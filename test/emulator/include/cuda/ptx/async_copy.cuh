// The host twin of aten_ext/cuda/ptx/async_copy.cuh.
#pragma once

#include "cuda/ptx/common.cuh"

namespace sdpa_memeff::ptx {

void copy_async(uint32_t to, const void* from, bool exists);
void wait_for_copies();
void end_copy_group();
void wait_for_earlier_groups();

}  // namespace sdpa_memeff::ptx
