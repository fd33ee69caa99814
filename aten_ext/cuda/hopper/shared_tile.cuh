// A tile in shared memory, laid out as TMA writes it and wgmma reads it.
#pragma once

#include "cuda/hopper/tensor_map.h"
#include "cuda/ptx/tma.cuh"

namespace sdpa_memeff::hopper {

// [piece][block of 64 columns][row][128 bytes], with the eight 16-byte chunks of row r permuted by XOR with r % 8.
template <int kRows, int kColumns, int kPieces = 1>
struct alignas(1024) SharedTile {
  static_assert(kRows % 8 == 0, "the swizzle repeats every 8 rows");
  static constexpr int kWidth = kColumns;
  static constexpr int kRowBytes = 128;
  static constexpr int kBlocks = ceil_div(kColumns, kBoxColumns);
  static constexpr int kBlockBytes = kRows * kRowBytes;
  static constexpr int kPieceBytes = kBlocks * kBlockBytes;

  unsigned char bytes[kPieces * kPieceBytes];

  SDPA_DEVICE uint32_t address() const { return ptx::shared_address(bytes); }

  SDPA_DEVICE static int offset(int row, int column) {
    return column / kBoxColumns * kBlockBytes + row * kRowBytes + ((column % kBoxColumns * 2) ^ (row % 8 * 16));
  }

  SDPA_DEVICE uint32_t address(int row, int column, int piece = 0) const {
    return address() + piece * kPieceBytes + offset(row, column);
  }

  // Of a tile that holds whole fp32 numbers: those at this even column and the next.
  SDPA_DEVICE float2 floats(int row, int column) const {
    return *reinterpret_cast<const float2*>(bytes + offset(row, 2 * column));
  }

  // What load() counts on its barrier when it starts at this column, and the map's box has so many rows.
  SDPA_DEVICE static uint32_t load_bytes(const TensorMap& from, int column = 0, int box_rows = kRows) {
    return kPieces * box_rows * 2 * smaller(from.width_from(column), kBlocks * kBoxColumns);
  }

  // `first_column` is a multiple of 8. All of a block's threads take part.
  SDPA_DEVICE void clear_from(int first_column) {
#pragma unroll 1
    for (int column = first_column; column < kColumns; column += 8) {
#pragma unroll 1
      for (int row = threadIdx.x; row < kPieces * kRows; row += blockDim.x) {
        *reinterpret_cast<uint4*>(bytes + row / kRows * kPieceBytes + offset(row % kRows, column)) =
            make_uint4(0, 0, 0, 0);
      }
    }
  }

  struct Corner {
    TensorMap::Origin origin;
    int head;
    int row;
    int column = 0;
  };

  // As many rows as the map's box has, to `first_row` on, which is a multiple of 8.
  SDPA_DEVICE void load(const TensorMap& from, const Corner& at, ptx::MBarrier& done, int first_row = 0) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int left = from.width_from(at.column) - block * kBoxColumns;
      if (left <= 0) break;
      const CUtensorMap& map = block > 0 && left < kBoxColumns ? from.tail : from.map;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        ptx::tma_load(address() + piece * kPieceBytes + block * kBlockBytes + first_row * kRowBytes, map,
                      at.column + block * kBoxColumns, at.origin.row + at.row,
                      at.head * from.head_step + piece * from.piece_heads, at.origin.batch, done);
      }
    }
  }

  SDPA_DEVICE void store(const TensorMap& to, const Corner& at, int first_row = 0) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      ptx::tma_store(to.map, at.column + block * kBoxColumns, at.origin.row + at.row, at.head * to.head_step,
                     at.origin.batch, address() + block * kBlockBytes + first_row * kRowBytes);
    }
  }
};

template <class Tile, int kStages>
SDPA_DEVICE void clear_from(Tile (&stages)[kStages], int first_column) {
  if (first_column >= Tile::kWidth) return;
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) stages[stage].clear_from(first_column);
}

}  // namespace sdpa_memeff::hopper
