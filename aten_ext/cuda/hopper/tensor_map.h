// Describes 16-bit tensors to the TMA unit, which moves them in boxes of up to 64 columns with the 128-byte swizzle.
#pragma once

#include <cuda.h>

#include "core/views.h"

namespace sdpa_memeff::hopper {

inline constexpr int kBoxColumns = 64;

// Coordinates are {column, row, head, batch}.
struct TensorMap {
  CUtensorMap map;
  CUtensorMap tail;  // For a trimmed box that follows whole ones.
  int columns;       // No box that starts here or later is loaded; its place in the tile stays as it is.
  bool trimmed;      // The last box ends at `columns`. Loads must then start at column 0.
  int head_step;     // 0 where the heads are broadcast, else 1.
  int batch_step;    // Likewise.
  int piece_heads;   // The pieces of an fp32 tensor lie this many heads apart.
  int longest;       // Of packed sequences; 0 for a dense tensor.

  SDPA_HOST_DEVICE bool has_tail() const { return trimmed && columns > kBoxColumns && columns % kBoxColumns != 0; }

  // The width of all the boxes that are loaded from this column on, which need not be a multiple of a box.
  SDPA_HOST_DEVICE int width_from(int column) const {
    const int left = larger(columns - column, 0);
    return trimmed ? left : round_up(left, kBoxColumns);
  }

  // Where one sequence's rows begin.
  struct Origin {
    int row;
    int batch;
  };

  // A packed tensor is described as overlapping windows of `longest` rows, one ending at each row. Through the window
  // that ends where a sequence does, TMA gives zeros for the rows after it, whatever those hold. The first
  // windows start before the tensor, so every box must hold at least one of the sequence's elements.
  SDPA_HOST_DEVICE Origin origin(int batch, int start = 0, int length = 0) const {
    return longest ? Origin{longest - length, start + length} : Origin{0, batch * batch_step};
  }
};

struct Extent {
  int batch;
  int heads;
  int rows;  // When packed, the longest sequence's.
  int columns;
  int pieces = 1;
  int packed_rows = 0;  // All rows of a packed tensor; 0 for a dense one.
};

struct Box {
  int rows;
  int heads = 1;
  // The last box of a row ends where the row does. TMA would pad a whole one with zeros, but that takes it up to half
  // as long again, which is more than the products of a narrow head can hide.
  bool trimmed = false;
};

TensorMap make_tensor_map(const RowView& view, const Extent& extent, Box box);

}  // namespace sdpa_memeff::hopper
