// A warpgroup's matrix products, over whole tiles and all the pieces of fp32 operands.
#pragma once

#include "cuda/hopper/shared_tile.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/fragment.cuh"

namespace sdpa_memeff::hopper {

using ptx::Major;

// Part of a SharedTile as an operand. Major::k sums over the tile's columns, Major::mn over its rows.
template <Major kMajor, class Tile>
struct SharedOperand {
  uint32_t chunk;  // Its address, in units of 16 bytes.

  // For the 16 summed elements of this step.
  SDPA_DEVICE uint64_t descriptor(int piece, int step) const {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr uint64_t kBetweenRowGroups = uint64_t{8 * Tile::kRowBytes / 16} << 32;
    constexpr uint32_t kBetweenBlocks = Tile::kBlockBytes / 16 << 16;
    const int offset = kMajor == Major::k ? step / 4 * Tile::kBlockBytes + step % 4 * 32 : step * 16 * Tile::kRowBytes;
    return kSwizzle128 | kBetweenRowGroups | (chunk + (kBetweenBlocks + (piece * Tile::kPieceBytes + offset) / 16));
  }
};

// Each row from `first` on gives one row or column of the result.
template <class Tile>
SDPA_DEVICE SharedOperand<Major::k, Tile> rows_of(const Tile& tile, int first = 0) {
  return {(tile.address() + first * Tile::kRowBytes) / 16};
}

// Each column from `first` on does. Columns that begin inside a block must end there too.
template <class Tile>
SDPA_DEVICE SharedOperand<Major::mn, Tile> columns_of(const Tile& tile, int first = 0, int first_row = 0) {
  return {(tile.address() + first / kBoxColumns * Tile::kBlockBytes + first_row * Tile::kRowBytes +
           first % kBoxColumns * 2) /
          16};
}

template <int kColumns>
SDPA_DEVICE void pin(tile::Accumulator<kColumns>& accumulator) {
#pragma unroll
  for (int i = 0; i < accumulator.kCount; ++i) ptx::pin(accumulator[i]);
}

template <DType kType, int kColumns, int kPieces>
SDPA_DEVICE void pin(tile::Operand<kType, kColumns, kPieces>& operand) {
#pragma unroll
  for (int i = 0; i < kPieces * kColumns / 4; ++i) {
    ptx::pin(operand.blocks[i / (kColumns / 4)][i % (kColumns / 4) / 4][i % 4]);
  }
}

// Keeps the compiler from working out every descriptor before the main loop, and running out of registers for them.
template <Major kMajor, class Tile>
SDPA_DEVICE void pin(SharedOperand<kMajor, Tile>& operand) {
  ptx::pin(operand.chunk);
}

// Likewise for the descriptors that the terms of an fp32 product have in common. Short of uniform registers for them,
// ptxas would use none in the whole kernel.
template <class Operand>
SDPA_DEVICE void forget_descriptors(Operand& operand) {
  if constexpr (requires { operand.chunk; }) pin(operand);
}

// Waits until at most kPending products are still running. `results` are the accumulators that become readable.
template <int kPending, class... Accumulators>
SDPA_DEVICE void finish(Accumulators&... results) {
  ptx::wgmma_wait<kPending>();
  (pin(results), ...);
}

struct Nothing {
  SDPA_DEVICE void operator()() const {}
};

// kMirrored takes the terms of fp32 in the order that makes K Q^T round exactly like Q K^T.
template <DType kType, int kPieces, bool kMirrored = false>
struct Products {
  bool bf16x2;  // Of three pieces, leave out the terms below 2^-16.

  // Starts result = a b, summed over kDepth elements.
  template <int kDepth, int kColumns, class A, class B>
  SDPA_DEVICE void start(tile::Accumulator<kColumns>& result, A&& a, B b) const {
    pin(a);
    pin(b);
    issue<kDepth>(result, a, b, false);
  }

  // Starts total += a b. The tensor cores truncate as they add, so a long fp32 sum would drift: there the product is
  // made apart, and has been added by the time this returns. Either way, started() is called at once.
  template <int kDepth, int kColumns, class A, class B, class Started = Nothing>
  SDPA_DEVICE void add(tile::Accumulator<kColumns>& total, A&& a, B b, Started started = {}) const {
    if constexpr (kType == DType::f32) {
      tile::Accumulator<kColumns> term;
      start<kDepth>(term, a, b);
      started();
      finish<0>(term);
      total.add(term);
    } else {
      pin(a);
      pin(b);
      pin(total);
      issue<kDepth>(total, a, b, true);
      started();
    }
  }

 private:
  static constexpr DType kPieceType = tile::piece_type(kType, kPieces);

  template <int kDepth, int kColumns, class A, class B>
  SDPA_DEVICE void issue(tile::Accumulator<kColumns>& result, A& a, B b, bool accumulate) const {
    if constexpr (kPieces != tile::kBf16x3) {
      issue_terms<kDepth, kPieces - 1>(result, a, b, accumulate);
    } else if (bf16x2) {
      issue_terms<kDepth, 1>(result, a, b, accumulate);
    } else {
      issue_terms<kDepth, 2>(result, a, b, accumulate);
    }
  }

  // Piece i of a times piece j of b is of order i + j. Small terms go first, while the sum is still small.
  template <int kDepth, int kHighestOrder, int kColumns, class A, class B>
  SDPA_DEVICE static void issue_terms(tile::Accumulator<kColumns>& result, A& a, B b, bool accumulate) {
    ptx::wgmma_fence();
#pragma unroll
    for (int order = kHighestOrder; order >= 0; --order) {
#pragma unroll
      for (int term = 0; term <= order; ++term) {
        const int piece = kMirrored ? order - term : term;
        if constexpr (kPieces > 1) {
          forget_descriptors(a);
          forget_descriptors(b);
        }
#pragma unroll
        for (int step = 0; step < kDepth / 16; ++step) {
          const bool first = order == kHighestOrder && term == 0 && step == 0;
          multiply(result, a, piece, step, b, order - piece, accumulate || !first);
        }
      }
    }
    ptx::wgmma_commit();
  }

  template <int kColumns, Major kMajorA, class TileA, Major kMajorB, class TileB>
  SDPA_DEVICE static void multiply(tile::Accumulator<kColumns>& result, const SharedOperand<kMajorA, TileA>& a,
                                   int a_piece, int step, const SharedOperand<kMajorB, TileB>& b, int b_piece,
                                   bool accumulate) {
    ptx::wgmma<kPieceType, kMajorA, kMajorB>(result.values, a.descriptor(a_piece, step), b.descriptor(b_piece, step),
                                             accumulate);
  }

  template <int kColumns, int kDepth, Major kMajorB, class TileB>
  SDPA_DEVICE static void multiply(tile::Accumulator<kColumns>& result, const tile::Operand<kType, kDepth, kPieces>& a,
                                   int a_piece, int step, const SharedOperand<kMajorB, TileB>& b, int b_piece,
                                   bool accumulate) {
    ptx::wgmma<kPieceType, kMajorB>(result.values, a.blocks[a_piece][step], b.descriptor(b_piece, step), accumulate);
  }
};

}  // namespace sdpa_memeff::hopper
