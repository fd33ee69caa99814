// The two matrix products of attention, for one warp's strips.
//
// In fp32 each number is split in registers into two TF32 pieces, and three of their four products are kept.
#pragma once

#include <array>

#include "cuda/portable/shared_tile.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/fragment.cuh"
#include "plan/modes.h"
#include "plan/portable_variants.h"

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
// of the first `channels` channels.
template <DType kType, int kChannels, class Function>
SDPA_DEVICE void over_channels(int channels, Function function) {
  constexpr int kQuarter = kChannels / 4;
  if constexpr (!plan::skips_quarters(kChannels, size_of(kType))) {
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

template <DType kType>
SDPA_DEVICE void multiply_square(float* sums, const uint32_t (&left)[4], const uint32_t (&right)[4]) {
  ptx::mma<kType>(sums, left, right[0], right[1]);
  ptx::mma<kType>(sums + 4, left, right[2], right[3]);
}

// Both products take kStrips strips at once, which share each load of the right operand.

// sums += (rows of `left`, from `row` on) * transpose(right), over the first `channels` channels.
template <Precision kPrecision, bool kTransposed, int kStrips = 1, DType kType, int kRows, int kColumns, int kWidth>
SDPA_DEVICE void multiply_over_channels(tile::Accumulator<kColumns>* sums, SharedTile<kType, kRows, kWidth> left,
                                        int row, SharedTile<kType, kColumns, kWidth> right, int channels) {
  over_channels<kType, kWidth>(channels, [&]<int kBegin, int kEnd>() {
#pragma unroll
    for (int channel = kBegin; channel < kEnd; channel += 16) {
      const int byte = channel * size_of(kType);
      if constexpr (kPrecision == Precision::half) {
        uint32_t a[kStrips][4], b[4];
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) left.load_left(a[strip], row + 16 * strip, byte);
#pragma unroll
        for (int column = 0; column < kColumns; column += 16) {
          right.load_right(b, column, byte);
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip) multiply_square<kType>(&sums[strip][column / 2], a[strip], b);
        }
      } else {
        SplitOperand<kPrecision, 2> a[kStrips];
        uint32_t words[2][4];
#pragma unroll
        for (int i = 0; i < 2 * kStrips; ++i) {
          left.load_left(words[i % 2], row + i / 2 * 16, byte + i % 2 * 32);
          a[i / 2].assign(i % 2, words[i % 2]);
        }
#pragma unroll
        for (int column = 0; column < kColumns; column += 16) {
          right.load_right(words[0], column, byte);
          right.load_right(words[1], column, byte + 32);
#pragma unroll
          for (int strip = 0; strip < kStrips; ++strip) {
            a[strip].template multiply<kTransposed>(&sums[strip][column / 2], words);
          }
        }
      }
    }
  });
}

// sums += (kRows columns of `weights`, from `first` on) * (`channels` channels of `right`, from `first_channel` on).
template <Precision kPrecision, int kStrips = 1, DType kType, int kColumns, int kRows, int kSlice, int kWidth>
SDPA_DEVICE void multiply_over_rows(tile::Accumulator<kSlice>* sums, const tile::Operand<kType, kColumns>* weights,
                                    int first, SharedTile<kType, kRows, kWidth> right, int channels,
                                    int first_channel = 0) {
  over_channels<kType, kSlice>(channels, [&]<int kBegin, int kEnd>() {
#pragma unroll
    for (int row = 0; row < kRows; row += 16) {
#pragma unroll
      for (int channel = kBegin; channel < kEnd; channel += 16) {
        uint32_t b[4];
        right.load_right_transposed(b, row, 2 * (first_channel + channel));
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          multiply_square<kType>(&sums[strip][channel / 2], weights[strip].blocks[0][(first + row) / 16], b);
        }
      }
    }
  });
}

template <Precision kPrecision, int kStrips = 1, int kColumns, int kRows, int kSlice, int kWidth>
SDPA_DEVICE void multiply_over_rows(tile::Accumulator<kSlice>* sums, const tile::Accumulator<kColumns>* weights,
                                    int first, SharedTile<DType::f32, kRows, kWidth> right, int channels,
                                    int first_channel = 0) {
  constexpr int kSteps = smaller(kRows / 8, 4 / kStrips);
#pragma unroll
  for (int row = 0; row < kRows; row += 8 * kSteps) {
    SplitOperand<kPrecision, kSteps> a[kStrips];
#pragma unroll
    for (int i = 0; i < kStrips * kSteps; ++i) {
      const auto word = [&](int n) {
        return __float_as_uint(weights[i / kSteps][(first + row) / 2 + i % kSteps * 4 + n]);
      };
      a[i / kSteps].assign(i % kSteps, {word(0), word(2), word(1), word(3)});
    }
    over_channels<DType::f32, kSlice>(channels, [&]<int kBegin, int kEnd>() {
#pragma unroll
      for (int channel = kBegin; channel < kEnd; channel += 16) {
        uint32_t b[kSteps][4];
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          right.load_right_words(b[step], row + 8 * step, 4 * (first_channel + channel));
        }
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) a[strip].multiply(&sums[strip][channel / 2], b);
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

// All of a warp's strips.
template <class C, int kColumns>
using Strips = std::array<tile::Accumulator<kColumns>, C::kStrips>;

template <DType kType, int kColumns, size_t kStrips>
SDPA_DEVICE auto as_weights(const std::array<tile::Accumulator<kColumns>, kStrips>& strips) {
  std::array<decltype(as_weights<kType>(strips[0])), kStrips> all;
#pragma unroll
  for (size_t strip = 0; strip < kStrips; ++strip) all[strip] = as_weights<kType>(strips[strip]);
  return all;
}

}  // namespace sdpa_memeff::portable
