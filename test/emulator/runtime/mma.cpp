// Warp-wide products.
#include "cuda/ptx/mma.cuh"

#include "runtime/machine.h"

namespace sdpa_memeff::ptx {

using namespace emulator;

namespace {

struct ProductLane {
  float* sums;
  const uint32_t* a;
  uint32_t b[2];
};

template <DType kType>
void multiply(void* const (&operands)[32]) {
  uint32_t a[16][8];
  std::conditional_t<kType == DType::f32, uint32_t, uint16_t> b[32 / size_of(kType)][8];
  float d[16][8];
  for (unsigned index = 0; index < 32; ++index) {
    if (!operands[index]) fail("mma needs the whole warp");
    const ProductLane lane = *static_cast<ProductLane*>(operands[index]);
    const unsigned g = index / 4, t = index % 4;
    for (unsigned i = 0; i < 2; ++i) {
      const unsigned word = t + 4 * i;
      a[g][word] = lane.a[2 * i];
      a[g + 8][word] = lane.a[2 * i + 1];
      if constexpr (kType == DType::f32) {
        b[word][g] = lane.b[i];
      } else {
        b[2 * word][g] = lane.b[i] & 0xffff;
        b[2 * word + 1][g] = lane.b[i] >> 16;
      }
      std::memcpy(&d[g + 8 * i][2 * t], lane.sums + 2 * i, 8);
    }
  }
  multiply_accumulate(kType, d[0], a, b, 16, 8);
  for (unsigned index = 0; index < 32; ++index) {
    float* sums = static_cast<ProductLane*>(operands[index])->sums;
    for (unsigned i = 0; i < 2; ++i) std::memcpy(sums + 2 * i, &d[index / 4 + 8 * i][index % 4 * 2], 8);
  }
}

}  // namespace

void mma(DType type, float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  static constexpr Collective kByType[] = {multiply<DType::f16>, multiply<DType::bf16>, multiply<DType::f32>};
  ProductLane lane{sums, a, {b0, b1}};
  run_collective(~0u, kByType[static_cast<int>(type)], &lane);
}

}  // namespace sdpa_memeff::ptx
