// Scalar arithmetic and conversions. A pair of 16-bit numbers travels as a uint32_t, the first in the low half.
#pragma once

#include "core/views.h"
#include "cuda/ptx/common.cuh"

namespace sdpa_memeff::ptx {

// 2^x to 2 ulp; subnormal results become 0.
SDPA_DEVICE float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// To a relative error of about 2^-16. PTX promises only 2^-11, so instruction_check measures it.
SDPA_DEVICE float tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Unlike fminf, NaN wins.
SDPA_DEVICE float min_or_nan(float a, float b) {
  float y;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

// One instruction on sm90.
SDPA_DEVICE int max_of_three(int a, int b, int c) { return __vimax3_s32(a, b, c); }

// Rounds to nearest even.
template <DType kType>
SDPA_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kType == DType::f16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <DType kType>
SDPA_DEVICE float2 unpack(uint32_t pair) {
  float2 values;
  if constexpr (kType == DType::f16) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
  } else {
    values = make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
  }
  return values;
}

}  // namespace sdpa_memeff::ptx
