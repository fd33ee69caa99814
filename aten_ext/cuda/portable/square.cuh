// A 16x16 block of weights that one warp leaves in shared memory, and another takes up transposed.
#pragma once

#include "cuda/portable/products.cuh"
#include "cuda/tile/score.cuh"

namespace sdpa_memeff::portable {

template <DType kType>
struct Square {
  static constexpr int kBytes = 16 * 16 * size_of(kType);

  // Register r of lane l, at word 32 r + l. In 16 bits those are four 8x8 matrices, as ldmatrix wants them, and the
  // middle two trade places. In fp32, odd registers swap neighbouring quads, or the transposed loads would meet in the
  // same banks.
  uint32_t* words;

  // Both take and give what as_weights() returns.

  template <class Weights>
  SDPA_DEVICE void store(const Weights& weights) const {
    const int lane = tile::lane_index();
#pragma unroll
    for (int r = 0; r < kBytes / 128; ++r) {
      if constexpr (kType == DType::f32) {
        words[32 * r + (lane ^ r % 2 * 4)] = __float_as_uint(weights[r]);
      } else {
        words[32 * r + lane] = weights.blocks[0][0][r % 2 * 2 + r / 2];
      }
    }
  }

  SDPA_DEVICE auto load_transposed() const {
    const int lane = tile::lane_index();
    if constexpr (kType == DType::f32) {
      tile::Accumulator<16> weights;
#pragma unroll
      for (int i = 0; i < weights.kCount; ++i) {
        // Where the writer held it.
        const int row = tile::lane_column() + i % 2, column = tile::lane_row();
        const int r = 4 * tile::half_of(i) + i / 4 * 2 + column % 2;
        weights[i] = __uint_as_float(words[32 * r + ((4 * row + column / 2) ^ column % 2 * 4)]);
      }
      return weights;
    } else {
      tile::Operand<kType, 16> weights;
      ptx::load_matrices_transposed(weights.blocks[0][0], ptx::shared_address(words) + 16 * lane);
      return weights;
    }
  }

  // The same as numbers.
  SDPA_DEVICE tile::Accumulator<16> read_transposed() const {
    if constexpr (kType == DType::f32) {
      return load_transposed();
    } else {
      tile::Accumulator<16> numbers;
      tile::read_bias_block<kType>(0, load_transposed().blocks[0][0],
                                   [&](int i, float number) { numbers[i] = number; });
      return numbers;
    }
  }
};

}  // namespace sdpa_memeff::portable
