// Scales a strip of scores and adds a bias to it.
#pragma once

#include "cuda/tile/element.cuh"
#include "cuda/tile/fragment.cuh"

namespace sdpa_memeff::tile {

// Reads global memory at any strides. `rows` point to column 0 of the tile, in two rows that exist; `columns` of the
// tile's columns exist.
template <DType kBiasType, int kColumns>
SDPA_DEVICE void add_bias(Accumulator<kColumns>& scores, float scale, const Element<kBiasType>* const (&rows)[2],
                          int64_t column_stride, int columns) {
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) {
    const int column = lane_column() + column_of(i);
    const float bias = column < columns ? load_element<kBiasType>(rows[half_of(i)] + column * column_stride) : 0.f;
    scores[i] = fmaf(scores[i], scale, bias);
  }
}

template <int kColumns>
SDPA_DEVICE void add_bias(Accumulator<kColumns>& scores, float scale, const Accumulator<kColumns>& bias) {
#pragma unroll
  for (int i = 0; i < scores.kCount; ++i) scores[i] = fmaf(scores[i], scale, bias[i]);
}

// From one 16x16 block of 16-bit numbers, as ldmatrix delivers it.
template <DType kBiasType, int kColumns>
SDPA_DEVICE void add_bias_block(Accumulator<kColumns>& scores, float scale, int block, const uint32_t (&pairs)[4]) {
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const float2 bias = ptx::unpack<kBiasType>(pairs[pair]);
    const int i = 8 * block + 2 * pair;
    scores[i] = fmaf(scores[i], scale, bias.x);
    scores[i + 1] = fmaf(scores[i + 1], scale, bias.y);
  }
}

}  // namespace sdpa_memeff::tile
