// The two matrix products of attention, for one warp's 16 rows.
//
// In fp32 each number is split in registers into two TF32 pieces, and three of their four products are kept.
#pragma once

#include "cuda/portable/shared_tile.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/fragment.cuh"
#include "plan/modes.h"

namespace sdpa_memeff::portable {

enum class Precision { half, tf32, fp32 };

// Calls function.template operator()<precision>().
template <DType kType, class Function>
SDPA_DEVICE void with_precision(plan::Arithmetic arithmetic, Function function) {
  if constexpr (kType != DType::f32) {
    function.template operator()<Precision::half>();
  } else if (arithmetic == plan::Arithmetic::tf32) {
    function.template operator()<Precision::tf32>();
  } else {
    function.template operator()<Precision::fp32>();
  }
}

// Calls function.template operator()<begin, end>() for a tile's first half, and for each further quarter that holds any
// of the first `channels` channels. Finer steps would put too many branches between the loads and their use.
template <int kChannels, class Function>
SDPA_DEVICE void over_channels(int channels, Function function) {
  constexpr int kQuarter = kChannels / 4;
  if constexpr (kQuarter < 16) {
    function.template operator()<0, kChannels>();
  } else {
    function.template operator()<0, 2 * kQuarter>();
    if (channels > 2 * kQuarter) function.template operator()<2 * kQuarter, 3 * kQuarter>();
    if (channels > 3 * kQuarter) function.template operator()<3 * kQuarter, kChannels>();
  }
}

// The tensor cores ignore the low 13 bits of each piece.
SDPA_DEVICE uint32_t high_piece(uint32_t word) { return ptx::round_for_tf32(word); }
SDPA_DEVICE uint32_t low_piece(uint32_t word) {
  return __float_as_uint(__uint_as_float(word) - __uint_as_float(high_piece(word) & 0xffffe000));
}

// The left operand of kSteps TF32 products.
template <Precision kPrecision, int kSteps>
struct SplitOperand {
  uint32_t high[kSteps][4];
  uint32_t low[kSteps][4];

  SDPA_DEVICE void assign(int step, const uint32_t (&words)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      high[step][i] = high_piece(words[i]);
      low[step][i] = low_piece(words[i]);
    }
  }

  // Adds this times `right` to the eight sums of a 16x16 block. With kTransposed, the terms come in the order that
  // gives the same bits as with the operands exchanged: a backward pass must see the very scores of the forward pass.
  template <bool kTransposed = false>
  SDPA_DEVICE void multiply(float* sums, const uint32_t (&right)[kSteps][4]) const {
    if constexpr (kPrecision == Precision::tf32) {
      add_term<high_piece>(sums, high, right);
    } else {
      // The tensor cores truncate their sums. So each chain is short, starts from zero, and has its small terms first.
      float chain[8] = {};
      if constexpr (kTransposed) add_term<low_piece>(chain, high, right);
      add_term<high_piece>(chain, low, right);
      if constexpr (!kTransposed) add_term<low_piece>(chain, high, right);
      add_term<high_piece>(chain, high, right);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[i] += chain[i];
        ptx::pin(sums[i]);  // Or the compiler puts off the additions, and holds every chain until then.
      }
    }
  }

 private:
  template <uint32_t (*kPiece)(uint32_t)>
  SDPA_DEVICE static void add_term(float* sums, const uint32_t (&left)[kSteps][4], const uint32_t (&right)[kSteps][4]) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      ptx::mma_tf32(sums, left[step], kPiece(right[step][0]), kPiece(right[step][1]));
      ptx::mma_tf32(sums + 4, left[step], kPiece(right[step][2]), kPiece(right[step][3]));
    }
  }
};

// sums += (16 rows of `left`, from `row` on) * transpose(right), over the first `channels` channels.
template <Precision kPrecision, bool kTransposed, DType kType, int kRows, int kColumns, int kWidth>
SDPA_DEVICE void multiply_over_channels(tile::Accumulator<kColumns>& sums, SharedTile<kType, kRows, kWidth> left,
                                        int row, SharedTile<kType, kColumns, kWidth> right, int channels) {
  over_channels<kWidth>(channels, [&]<int kBegin, int kEnd>() {
#pragma unroll
    for (int channel = kBegin; channel < kEnd; channel += 16) {
      const int byte = channel * size_of(kType);
      if constexpr (kPrecision == Precision::half) {
        uint32_t a[4], b[4];
        left.load_left(a, row, byte);
#pragma unroll
        for (int column = 0; column < kColumns; column += 16) {
          right.load_right(b, column, byte);
          ptx::mma<kType>(&sums[column / 2], a, b[0], b[1]);
          ptx::mma<kType>(&sums[column / 2 + 4], a, b[2], b[3]);
        }
      } else {
        SplitOperand<kPrecision, 2> a;
        uint32_t words[2][4];
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          left.load_left(words[step], row, byte + 32 * step);
          a.assign(step, words[step]);
        }
#pragma unroll
        for (int column = 0; column < kColumns; column += 16) {
          right.load_right(words[0], column, byte);
          right.load_right(words[1], column, byte + 32);
          a.template multiply<kTransposed>(&sums[column / 2], words);
        }
      }
    }
  });
}

// sums += (kRows columns of `weights`, from `first` on) * right, for the first `channels` channels.
template <Precision kPrecision, DType kType, int kColumns, int kRows, int kSlice>
SDPA_DEVICE void multiply_over_rows(tile::Accumulator<kSlice>& sums, const tile::Operand<kType, kColumns>& weights,
                                    int first, SharedTile<kType, kRows, kSlice> right, int channels) {
  over_channels<kSlice>(channels, [&]<int kBegin, int kEnd>() {
#pragma unroll
    for (int row = 0; row < kRows; row += 16) {
#pragma unroll
      for (int channel = kBegin; channel < kEnd; channel += 16) {
        uint32_t b[4];
        right.load_right_transposed(b, row, 2 * channel);
        ptx::mma<kType>(&sums[channel / 2], weights.blocks[0][(first + row) / 16], b[0], b[1]);
        ptx::mma<kType>(&sums[channel / 2 + 4], weights.blocks[0][(first + row) / 16], b[2], b[3]);
      }
    }
  });
}

template <Precision kPrecision, int kColumns, int kRows, int kSlice>
SDPA_DEVICE void multiply_over_rows(tile::Accumulator<kSlice>& sums, const tile::Accumulator<kColumns>& weights,
                                    int first, SharedTile<DType::f32, kRows, kSlice> right, int channels) {
  constexpr int kSteps = smaller(kRows / 8, 4);
#pragma unroll
  for (int row = 0; row < kRows; row += 8 * kSteps) {
    SplitOperand<kPrecision, kSteps> a;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto word = [&](int i) { return __float_as_uint(weights[(first + row) / 2 + 4 * step + i]); };
      a.assign(step, {word(0), word(2), word(1), word(3)});
    }
    over_channels<kSlice>(channels, [&]<int kBegin, int kEnd>() {
#pragma unroll
      for (int channel = kBegin; channel < kEnd; channel += 16) {
        uint32_t b[kSteps][4];
#pragma unroll
        for (int step = 0; step < kSteps; ++step) right.load_right_words(b[step], row + 8 * step, 4 * channel);
        a.multiply(&sums[channel / 2], b);
      }
    });
  }
}

// A strip as the `weights` of multiply_over_rows: packed to 16 bits, or in fp32 left to be split when it is needed.
template <DType kType, int kColumns>
SDPA_DEVICE auto as_weights(const tile::Accumulator<kColumns>& strip) {
  if constexpr (kType == DType::f32) {
    return strip;
  } else {
    tile::Operand<kType, kColumns> packed;
    packed.assign(strip);
    return packed;
  }
}

}  // namespace sdpa_memeff::portable
