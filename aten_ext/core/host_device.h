// Marks the functions of core/ that both the CPU kernels and the CUDA kernels call.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define SDPA_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define SDPA_HOST_DEVICE inline
#endif

namespace sdpa_memeff {

inline constexpr float kLog2e = 1.4426950408889634f;

template <class T>
SDPA_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
SDPA_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
SDPA_HOST_DEVICE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
SDPA_HOST_DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
SDPA_HOST_DEVICE constexpr T clamp(T value, T lowest, T highest) {
  return smaller(larger(value, lowest), highest);
}

// Rounded once, unless the processor could do that only in software.
SDPA_HOST_DEVICE float multiply_add(float a, float b, float c) {
#if defined(__CUDA_ARCH__) || defined(FP_FAST_FMAF)
  return fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

SDPA_HOST_DEVICE float reciprocal(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1.f, x);  // The exact division is a subroutine.
#else
  return 1.f / x;
#endif
}

// The upper half of the 64-bit product.
SDPA_HOST_DEVICE uint32_t high_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return __umulhi(a, b);  // From the plain form, ptxas makes one instruction more.
#else
  return static_cast<uint32_t>(uint64_t{a} * b >> 32);
#endif
}

}  // namespace sdpa_memeff
