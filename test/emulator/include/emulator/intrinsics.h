// CUDA's built-in variables and device functions.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "emulator/vector_types.h"

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

// ---- Block and warp

void __syncthreads();
int __syncthreads_or(int predicate);
inline int __syncthreads_and(int predicate) { return !__syncthreads_or(!predicate); }
void __syncwarp(unsigned mask = ~0u);
[[noreturn]] void __trap();

namespace sdpa_memeff::emulator {

enum class Reduction { bit_or, bit_and, add, max, min };

int64_t reduce(unsigned mask, Reduction reduction, int64_t value);
uint64_t shuffle_bits(unsigned mask, uint64_t bits, int source_lane);

// After an atomic on an integer, which is how blocks draw items and tickets.
void yield_to_other_blocks();

template <class T>
T exchange(T* to, T value) {
  const T old = *to;
  *to = value;
  if constexpr (std::is_integral_v<T>) yield_to_other_blocks();
  return old;
}

inline int lane() { return threadIdx.x % 32; }

template <class T>
T shuffle(unsigned mask, T value, int source_lane) {
  static_assert(std::is_arithmetic_v<T> || std::is_enum_v<T>, "CUDA shuffles numbers only");
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = shuffle_bits(mask, bits, source_lane);
  memcpy(&value, &bits, sizeof(T));
  return value;
}

}  // namespace sdpa_memeff::emulator

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return sdpa_memeff::emulator::shuffle(mask, value, (sdpa_memeff::emulator::lane() & -width) | (source & (width - 1)));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  const int lane = sdpa_memeff::emulator::lane();
  return sdpa_memeff::emulator::shuffle(mask, value, (lane ^ bits) <= (lane | (width - 1)) ? lane ^ bits : lane);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32) {
  const int lane = sdpa_memeff::emulator::lane();
  return sdpa_memeff::emulator::shuffle(mask, value, lane % width >= distance ? lane - distance : lane);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = 32) {
  const int lane = sdpa_memeff::emulator::lane();
  return sdpa_memeff::emulator::shuffle(mask, value, lane % width + distance < width ? lane + distance : lane);
}

#define SDPA_REDUCTION(name, reduction, T)                                                          \
  inline T name(unsigned mask, T value) {                                                           \
    return sdpa_memeff::emulator::reduce(mask, sdpa_memeff::emulator::Reduction::reduction, value); \
  }
SDPA_REDUCTION(__reduce_or_sync, bit_or, unsigned)
SDPA_REDUCTION(__reduce_and_sync, bit_and, unsigned)
SDPA_REDUCTION(__reduce_add_sync, add, unsigned)
SDPA_REDUCTION(__reduce_add_sync, add, int)
SDPA_REDUCTION(__reduce_max_sync, max, unsigned)
SDPA_REDUCTION(__reduce_max_sync, max, int)
SDPA_REDUCTION(__reduce_min_sync, min, unsigned)
SDPA_REDUCTION(__reduce_min_sync, min, int)
#undef SDPA_REDUCTION

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  return __reduce_or_sync(mask, unsigned{predicate != 0} << sdpa_memeff::emulator::lane());
}
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return !__any_sync(mask, !predicate); }

// ---- Memory. One fiber runs at a time, so every access is atomic and ordered.

inline void __threadfence() {}
inline void __threadfence_block() {}

// clang-format off
template <class T> T __ldg(const T* from) { return *from; }
template <class T> T __ldcg(const T* from) { return *from; }
template <class T> T __ldcs(const T* from) { return *from; }
template <class T> void __stcg(T* to, std::type_identity_t<T> value) { *to = value; }
template <class T> void __stcs(T* to, std::type_identity_t<T> value) { *to = value; }

template <class T> T atomicExch(T* to, std::type_identity_t<T> value) { return sdpa_memeff::emulator::exchange(to, value); }
template <class T> T atomicAdd(T* to, std::type_identity_t<T> value) { return atomicExch(to, *to + value); }
template <class T> T atomicOr(T* to, std::type_identity_t<T> value) { return atomicExch(to, *to | value); }
template <class T> T atomicAnd(T* to, std::type_identity_t<T> value) { return atomicExch(to, *to & value); }
template <class T> T atomicMax(T* to, std::type_identity_t<T> value) { return atomicExch(to, *to < value ? value : *to); }
template <class T> T atomicMin(T* to, std::type_identity_t<T> value) { return atomicExch(to, *to < value ? *to : value); }
// clang-format on

// ---- Bits

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }

inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (x >> bit & 1) << (31 - bit);
  return reversed;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned chosen = 0;
  for (int i = 0; i < 4; ++i) chosen |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return chosen;
}

inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) << (shift < 32 ? shift : 32) >> 32;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t{high} << 32 | low) >> (shift < 32 ? shift : 32);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_lc(low, high, shift % 32);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_rc(low, high, shift % 32);
}

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

// ---- Arithmetic. glibc declares the first three names for itself, but does not export them.

#define __logf logf
#define __log2f log2f
#define __expf expf
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * 0 : a / b; }

template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  if constexpr (std::is_floating_point_v<A>) return fmin(a, b);
  return b < a ? b : a;
}

template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
  if constexpr (std::is_floating_point_v<A>) return fmax(a, b);
  return a < b ? b : a;
}
