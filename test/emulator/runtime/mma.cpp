// Warp-wide products.
#include "cuda/ptx/mma.cuh"

#include "emulator/narrow_floats.h"
#include "runtime/machine.h"

namespace sdpa_memeff::ptx {

using namespace emulator;

namespace {

struct ProductLane {
  float* sums;
  const uint32_t* a;
  uint32_t b[2];
};

// A TF32 number takes the place of a pair of 16-bit ones, with a zero beside it.
template <DType kType>
void decode(uint32_t bits, double& first, double& second) {
  first = kType == DType::f32 ? __uint_as_float(bits & 0xffffe000) : widen(kType, bits & 0xffff);
  second = kType == DType::f32 ? 0 : widen(kType, bits >> 16);
}

template <DType kType>
void multiply(void* const (&operands)[32]) {
  alignas(64) double a[16][16], b[16][8];
  alignas(64) float d[16][8];
  for (int index = 0; index < 32; ++index) {
    if (!operands[index]) fail("mma needs the whole warp");
    const ProductLane& lane = *static_cast<ProductLane*>(operands[index]);
    const int g = index / 4, t = index % 4 * 2;
    for (int i = 0; i < 2; ++i) {
      decode<kType>(lane.a[2 * i], a[g][t + 8 * i], a[g][t + 8 * i + 1]);
      decode<kType>(lane.a[2 * i + 1], a[g + 8][t + 8 * i], a[g + 8][t + 8 * i + 1]);
      decode<kType>(lane.b[i], b[t + 8 * i][g], b[t + 8 * i + 1][g]);
      std::memcpy(&d[g + 8 * i][t], lane.sums + 2 * i, 8);
    }
  }
  multiply_accumulate(d[0], a[0], b[0], 16, 8);
  for (int index = 0; index < 32; ++index) {
    float* sums = static_cast<ProductLane*>(operands[index])->sums;
    for (int i = 0; i < 2; ++i) std::memcpy(sums + 2 * i, &d[index / 4 + 8 * i][index % 4 * 2], 8);
  }
}

}  // namespace

void mma(DType type, float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  constexpr Collective kByType[] = {multiply<DType::f16>, multiply<DType::bf16>, multiply<DType::f32>};
  ProductLane lane{sums, a, {b0, b1}};
  run_collective(~0u, kByType[static_cast<int>(type)], &lane);
}

}  // namespace sdpa_memeff::ptx
