// The tensor core's arithmetic: sixteen exact products join the accumulator at once, and the sum is truncated.
#include "runtime/machine.h"

namespace sdpa_memeff::emulator {

[[gnu::target_clones("avx512f", "avx2", "default")]]
void multiply_accumulate(float* __restrict d, const double* __restrict a, const double* __restrict b, int rows, int n) {
  constexpr uint64_t kFloatBits = ~uint64_t{0} << (52 - 23);
  using Doubles = double __attribute__((vector_size(64), aligned(8)));
  using Bits = uint64_t __attribute__((vector_size(64), aligned(8)));
  using Floats = float __attribute__((vector_size(32), aligned(4)));
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < n; column += 8) {
      Floats& result = *reinterpret_cast<Floats*>(&d[row * n + column]);
      Doubles sum = __builtin_convertvector(result, Doubles);
      for (int k = 0; k < 16; ++k) sum += a[row * 16 + k] * *reinterpret_cast<const Doubles*>(&b[k * n + column]);
      result = __builtin_convertvector(reinterpret_cast<Doubles>(reinterpret_cast<Bits>(sum) & kFloatBits), Floats);
    }
  }
}

}  // namespace sdpa_memeff::emulator
