// Conversions between fp32 and the bits of fp16 and bf16, rounding to nearest even.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/views.h"

namespace sdpa_memeff::emulator {

inline float widen(DType type, uint16_t bits) {
  if (type == DType::bf16) return __builtin_bit_cast(float, uint32_t{bits} << 16);
  const uint32_t sign = (bits & 0x8000u) << 16, rest = (bits & 0x7fffu) << 13;
  const float finite = __builtin_bit_cast(float, sign | rest) * 0x1p112f;  // Corrects the bias, also for subnormals.
  return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, finite) | (rest >= 0x0f800000 ? 0x7f800000 : 0));
}

inline uint16_t narrow(DType type, float value) {
  if (value != value) return 0x7fff;
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  if (type == DType::bf16) return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const uint32_t sign = bits >> 16 & 0x8000;
  const float magnitude = std::fabs(value);
  if (magnitude >= 65520.f) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | static_cast<uint32_t>(std::lrint(magnitude * 0x1p24f));
  const uint32_t rebiased = (bits & 0x7fffffff) - (112u << 23);
  return sign | (rebiased + 0xfff + (rebiased >> 13 & 1)) >> 13;
}

}  // namespace sdpa_memeff::emulator
