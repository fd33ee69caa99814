// Marks the functions of core/ that both the CPU kernels and the CUDA kernels call.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SDPA_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define SDPA_HOST_DEVICE inline
#endif

namespace sdpa_memeff {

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

// The upper half of the 64-bit product.
SDPA_HOST_DEVICE uint32_t high_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return __umulhi(a, b);  // From the plain form, ptxas makes one instruction more.
#else
  return static_cast<uint32_t>(uint64_t{a} * b >> 32);
#endif
}

}  // namespace sdpa_memeff
