// The tensor cores take an fp32 number as a sum of 16-bit pieces, largest first. There are two ways to cut it:
//
//   bf16x3   Three bf16 pieces hold any number. A product has six terms that matter.
//   fp16x2   Two fp16 pieces hold 23 bits of a number, if it lies in fp16's range. A product has three terms.
#pragma once

#include "cuda/ptx/math.cuh"

namespace sdpa_memeff::tile {

inline constexpr int kBf16x3 = 3;
inline constexpr int kFp16x2 = 2;

// fp16x2 pieces are cut from an input or a weight times this. Their error is then never below 2^-32 for an input and
// 2^-40 for a weight, and an input must stay below 512.
inline constexpr float kFp16InputScale = 0x1p7f;
inline constexpr float kFp16WeightScale = 0x1p15f;

SDPA_HOST_DEVICE constexpr int pieces_of(DType dtype) { return dtype == DType::f32 ? kBf16x3 : 1; }

SDPA_HOST_DEVICE constexpr DType piece_type(DType dtype, int pieces) {
  return pieces == kBf16x3 ? DType::bf16 : pieces == kFp16x2 ? DType::f16 : dtype;
}

// Takes the next piece off two numbers. bf16x3 pieces truncate, because rounding could overflow next to FLT_MAX.
template <DType kType, int kPieces>
SDPA_DEVICE uint32_t take_piece(float& low, float& high) {
  constexpr DType kPieceType = piece_type(kType, kPieces);
  const uint32_t pair = kPieces == kBf16x3 ? __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632)
                                           : ptx::pack<kPieceType>(low, high);
  if constexpr (kPieces == kBf16x3) {
    low -= __uint_as_float(__float_as_uint(low) & 0xffff0000);
    high -= __uint_as_float(__float_as_uint(high) & 0xffff0000);
  } else if constexpr (kPieces == kFp16x2) {
    const float2 taken = ptx::unpack<kPieceType>(pair);
    low -= taken.x;
    high -= taken.y;
  }
  return pair;
}

}  // namespace sdpa_memeff::tile
