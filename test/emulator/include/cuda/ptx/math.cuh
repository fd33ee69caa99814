// The host twin of aten_ext/cuda/ptx/math.cuh.
#pragma once

#include "core/views.h"
#include "cuda/ptx/common.cuh"

namespace sdpa_memeff::ptx {

float exp2(float x);
float tanh(float x);
float min_or_nan(float a, float b);
inline int max_of_three(int a, int b, int c) { return larger(larger(a, b), c); }

uint32_t pack(DType type, float low, float high);
float2 unpack(DType type, uint32_t pair);

template <DType kType>
uint32_t pack(float low, float high) {
  return pack(kType, low, high);
}

template <DType kType>
float2 unpack(uint32_t pair) {
  return unpack(kType, pair);
}

}  // namespace sdpa_memeff::ptx
