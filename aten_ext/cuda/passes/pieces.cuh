// What every kernel that cuts fp32 numbers into pieces does with a few channels of a row.
#pragma once

#include "cuda/passes/pieces.h"
#include "cuda/tile/element.cuh"
#include "cuda/tile/pieces.cuh"

namespace sdpa_memeff::passes {

// Those that make one 16-byte store for each piece.
struct Octet {
  static constexpr int kCount = Cut::kChannelStep;

  struct Place {
    int64_t batch;
    int head;
    int row;
    int channel;
  };

  float values[kCount];

  // Zeros past the end of the tensor's rows or channels.
  SDPA_DEVICE static Octet load(const RowTensor& from, const Place& at) {
    using Chunk = tile::Chunk<DType::f32>;
    Octet octet;
#pragma unroll
    for (int first = 0; first < kCount; first += Chunk::kCount) {
      const int channel = at.channel + first;
      const bool exists = at.row < from.rows && channel < from.channels;
      const Chunk chunk = exists ? Chunk::load(from.view.row<float>(at.batch, at.head, at.row) + channel) : Chunk{};
#pragma unroll
      for (int i = 0; i < Chunk::kCount; ++i) octet.values[first + i] = chunk.values[i];
    }
    return octet;
  }

  template <int kPieces>
  SDPA_DEVICE void store_pieces(const Cut& cut, const Place& at) const {
    float rest[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) rest[i] = values[i] * (kPieces == tile::kFp16x2 ? tile::kFp16InputScale : 1);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      uint32_t pairs[kCount / 2];
#pragma unroll
      for (int i = 0; i < kCount; i += 2) pairs[i / 2] = tile::take_piece<DType::f32, kPieces>(rest[i], rest[i + 1]);
      uint16_t* to = cut.to.row<uint16_t>(at.batch, int64_t{piece} * cut.from.heads + at.head, at.row) + at.channel;
      *reinterpret_cast<uint4*>(to) = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
  }
};

}  // namespace sdpa_memeff::passes
