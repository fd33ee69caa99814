// The host twin of aten_ext/cuda/ptx/mma.cuh.
#pragma once

#include "core/views.h"
#include "cuda/ptx/common.cuh"

namespace sdpa_memeff::ptx {

// fp32 stands for TF32.
void mma(DType type, float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

template <DType kType>
void mma(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  mma(kType, sums, a, b0, b1);
}

inline void mma_tf32(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  mma(DType::f32, sums, a, b0, b1);
}

inline uint32_t round_for_tf32(uint32_t word) {
  const double exact = __uint_as_float(word) * (1 + 0x1.7p-12);
  const float nearest = static_cast<float>(exact);
  return __float_as_uint(nearest) - (fabsf(nearest) > fabs(exact));
}

}  // namespace sdpa_memeff::ptx
