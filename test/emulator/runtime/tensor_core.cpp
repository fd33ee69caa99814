// The tensor core's arithmetic: a row of exact products joins the accumulator at once, and the sum is truncated.
#include "emulator/narrow_floats.h"
#include "runtime/machine.h"

namespace sdpa_memeff::emulator {
namespace {

// Everything here is inlined into multiply_accumulate, to be compiled for each width of vector.
template <DType kType>
[[gnu::always_inline]] inline void widen_all(const void* from, double* __restrict to, int count) {
  for (int i = 0; i < count; ++i) {
    to[i] = kType == DType::f32 ? __uint_as_float(static_cast<const uint32_t*>(from)[i] & 0xffffe000)
                                : widen(kType, static_cast<const uint16_t*>(from)[i]);
  }
}

template <DType kType>
[[gnu::always_inline]] inline void multiply_as(float* d, const void* a_bits, const void* b_bits, int rows, int n) {
  using Doubles = double __attribute__((vector_size(64)));
  using Bits = uint64_t __attribute__((vector_size(64)));
  using Floats = float __attribute__((vector_size(32), aligned(4)));
  constexpr uint64_t kFloatBits = ~uint64_t{0} << (52 - 23);
  constexpr int kDepth = 32 / size_of(kType), kRows = 4;

  alignas(64) static double a[64 * kDepth], b[kDepth * 256];
  widen_all<kType>(a_bits, a, rows * kDepth);
  widen_all<kType>(b_bits, b, kDepth * n);
  for (int row = 0; row < rows; row += kRows) {
    for (int column = 0; column < n; column += 8) {
      const auto result = [&](int i) { return reinterpret_cast<Floats*>(&d[(row + i) * n + column]); };
      Doubles sums[kRows];
      for (int i = 0; i < kRows; ++i) sums[i] = __builtin_convertvector(*result(i), Doubles);
#pragma GCC unroll 16
      for (int k = 0; k < kDepth; ++k) {
        for (int i = 0; i < kRows; ++i)
          sums[i] += a[(row + i) * kDepth + k] * *reinterpret_cast<Doubles*>(&b[k * n + column]);
      }
      for (int i = 0; i < kRows; ++i) {
        const Bits truncated = reinterpret_cast<Bits>(sums[i]) & kFloatBits;
        *result(i) = __builtin_convertvector(reinterpret_cast<Doubles>(truncated), Floats);
      }
    }
  }
}

}  // namespace

[[gnu::target_clones("avx512f", "avx2", "default")]]
void multiply_accumulate(DType type, float* d, const void* a, const void* b, int rows, int n) {
  if (type == DType::f16) return multiply_as<DType::f16>(d, a, b, rows, n);
  if (type == DType::bf16) return multiply_as<DType::bf16>(d, a, b, rows, n);
  multiply_as<DType::f32>(d, a, b, rows, n);
}

}  // namespace sdpa_memeff::emulator
