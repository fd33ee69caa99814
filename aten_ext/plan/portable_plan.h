// How a call is divided among the blocks of a portable kernel. The kernels read these.
#pragma once

#include <bit>

#include "core/schedule.h"
#include "plan/modes.h"
#include "plan/portable_variants.h"

namespace sdpa_memeff::plan {

// A block's number has these digits, the fastest first, so that blocks which read the same data run together. In the
// tiled kernels the last three make one, an item of the schedule.
struct Grid {
  int slices = 1;  // Of the result's channels.
  int splits = 1;  // Blocks that take turns at the tiles of one walk, and whose sums are merged afterwards.
  int tiles = 1;   // Of rows. With a list of tiles, its capacity, and then `batch` is 1.
  int heads = 1;
  int batch = 1;  // With a list of splits, its capacity, and then `splits` is 1.
  Listing listing;
  SlotOrder order;
  Schedule schedule;

  int64_t blocks() const { return int64_t{slices} * splits * tiles * heads * batch; }
};

constexpr int ceil_log2(int value) { return std::bit_width(static_cast<unsigned>(value - 1)); }

// When queries are few, a block takes several heads that share their keys: its row r is query r % 2^shift of head
// r / 2^shift.
struct PackGqa {
  int heads;
  int shift;

  static constexpr PackGqa none(int rows) { return {1, std::countr_zero(static_cast<unsigned>(rows))}; }

  SDPA_HOST_DEVICE int head_of(int row) const { return row >> shift; }
  SDPA_HOST_DEVICE int query_of(int row) const { return row & ((1 << shift) - 1); }
};

struct PortableKernel {
  int index;  // In its pass's table.
  PortableVariant variant;
  Grid grid;
  PackGqa gqa;
};

// Counts along the four axes of the score matrices.
struct Extents {
  int batch;
  int heads;
  int queries;
  int keys;

  SDPA_HOST_DEVICE int64_t count() const { return int64_t{batch} * heads * queries * keys; }
};

// Each tile of a bias's gradient has one owner, or `splits` of them, who sums the tiles of scores that map to it.
struct BiasGradientKernel {
  int index;
  PortableVariant variant;
  Extents elements;  // Of the gradient.
  Extents owned;     // Its tiles.
  Extents summed;    // The tiles of scores behind each of those.
  int splits;
  int parts;  // Partial sums of each element: one a split, or one a warp of each split when queries are summed.

  int64_t blocks() const { return owned.count() * splits; }
};

struct Decode {
  int index;
  bool common;  // The row's form; see kRare. It takes no list either.
  Arithmetic arithmetic;
  int warps;
  Grid grid;
  PackGqa gqa;
};

struct ShortBackward {
  int index;
  bool common;
  Arithmetic arithmetic;
  int query_strips;
  int key_strips;
  int parts;            // Blocks for each head, which take turns at the samples.
  bool sums_grad_bias;  // Over the samples: in shared memory, and then over the parts.
  int shared_bytes;

  int warps() const { return larger(query_strips, key_strips); }
};

}  // namespace sdpa_memeff::plan
