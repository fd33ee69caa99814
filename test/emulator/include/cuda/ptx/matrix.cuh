// The host twin of aten_ext/cuda/ptx/matrix.cuh.
#pragma once

#include "cuda/ptx/common.cuh"

namespace sdpa_memeff::ptx {

void load_matrices(uint32_t (&to)[4], uint32_t address);
void load_matrices_transposed(uint32_t (&to)[4], uint32_t address);
void store_matrices(uint32_t address, const uint32_t (&from)[4]);
void store_matrices_transposed(uint32_t address, const uint32_t (&from)[4]);

}  // namespace sdpa_memeff::ptx
