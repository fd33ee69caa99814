// A warp's 16-row strip of a matrix, held in registers the way both mma.sync and wgmma lay it out.
#pragma once

#include "cuda/tile/pieces.cuh"

namespace sdpa_memeff::tile {

inline constexpr uint32_t kAllLanes = 0xffffffff;

SDPA_DEVICE int lane_index() { return threadIdx.x % 32; }

// For a branch that seldom runs. The compiler would work out what follows from lane_index() before the main loop, and
// spill to make room for it.
SDPA_DEVICE int fresh_lane_index() {
  uint32_t thread = threadIdx.x;
  ptx::pin(thread);
  return thread % 32;
}

// Four lanes, a quad, share two rows: lane_row() and the one 8 below. Of every 8 columns, a lane holds lane_column()
// and the next.
SDPA_DEVICE int lane_row() { return lane_index() / 4; }
SDPA_DEVICE int lane_column() { return lane_index() % 4 * 2; }

SDPA_DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

SDPA_DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

// Element i of an accumulator lies in row lane_row() + 8 * half_of(i), column lane_column() + column_of(i).
SDPA_HOST_DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
SDPA_HOST_DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

template <int kColumns>
struct Accumulator {
  static_assert(kColumns % 16 == 0, "a strip is made of 16x16 blocks");
  static constexpr int kCount = kColumns / 2;

  float values[kCount];

  SDPA_DEVICE float& operator[](int i) { return values[i]; }
  SDPA_DEVICE float operator[](int i) const { return values[i]; }

  SDPA_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = 0.f;
  }

  SDPA_DEVICE void scale(float factor) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= factor;
  }

  SDPA_DEVICE void scale_each(const Accumulator& factors) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= factors[i];
  }

  SDPA_DEVICE void scale_rows(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= factors[half_of(i)];
  }

  // The 16x16 block of this number.
  SDPA_DEVICE Accumulator<16> square(int block) const {
    Accumulator<16> part;
#pragma unroll
    for (int i = 0; i < 8; ++i) part[i] = values[8 * block + i];
    return part;
  }

  template <int kOtherColumns>
  SDPA_DEVICE void add(const Accumulator<kOtherColumns>& other, int first_column = 0) {
#pragma unroll
    for (int i = 0; i < other.kCount; ++i) values[first_column / 2 + i] += other[i];
  }
};

template <int kColumns, int kParts>
SDPA_DEVICE Accumulator<kParts * kColumns> side_by_side(const Accumulator<kColumns> (&parts)[kParts]) {
  Accumulator<kParts * kColumns> whole;
#pragma unroll
  for (int i = 0; i < whole.kCount; ++i) whole[i] = parts[i / (kColumns / 2)][i % (kColumns / 2)];
  return whole;
}

// A strip as the left operand of a product: four registers for each piece of each 16x16 block.
template <DType kType, int kColumns, int kPieces = pieces_of(kType)>
struct Operand {
  uint32_t blocks[kPieces][kColumns / 16][4];

  SDPA_DEVICE void assign(const Accumulator<kColumns>& from) {
#pragma unroll
    for (int pair = 0; pair < kColumns / 4; ++pair) {
      float low = from[2 * pair], high = from[2 * pair + 1];
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece)
        blocks[piece][pair / 4][pair % 4] = take_piece<kType, kPieces>(low, high);
    }
  }
};

}  // namespace sdpa_memeff::tile
