// Chooses the portable kernel and its grid for each pass of a call, from sizes alone.
#pragma once

#include <bit>

#include "core/params.h"
#include "cuda/context.h"
#include "plan/portable_variants.h"

namespace sdpa_memeff::portable {

// A block's number has these digits, the fastest first, so that blocks which read the same data run together.
struct Grid {
  int slices = 1;  // Of the result's channels.
  int splits = 1;  // Blocks that take turns at the tiles of one walk, and whose sums are merged afterwards.
  int tiles = 1;   // Of rows.
  int heads = 1;
  int batch = 1;

  int64_t blocks() const { return int64_t{slices} * splits * tiles * heads * batch; }
};

constexpr int ceil_log2(int value) { return std::bit_width(static_cast<unsigned>(value - 1)); }

// When queries are few, a block takes several heads that share their keys: its row r is query r % 2^shift of head
// r / 2^shift.
struct HeadPacking {
  int heads;
  int shift;

  static constexpr HeadPacking none(int rows) { return {1, std::countr_zero(static_cast<unsigned>(rows))}; }

  SDPA_HOST_DEVICE int head_of(int row) const { return row >> shift; }
  SDPA_HOST_DEVICE int query_of(int row) const { return row & ((1 << shift) - 1); }
};

struct Plan {
  int index;  // In the pass's table.
  Variant variant;
  Grid grid;
  HeadPacking packing;
};

Plan plan_forward(const Problem& problem, const cuda::Device& device);
Plan plan_query_gradient(const Problem& problem);
Plan plan_key_gradient(const Problem& problem, const cuda::Device& device);

// The forward pass again, for its rows' sums only.
Plan plan_row_sums(const Problem& problem);

// Counts along the four axes of the score matrices.
struct Extents {
  int batch;
  int heads;
  int queries;
  int keys;

  SDPA_HOST_DEVICE int64_t count() const { return int64_t{batch} * heads * queries * keys; }
};

// Each tile of a bias's gradient has one owner, or `splits` of them, who sums the tiles of scores that map to it.
struct BiasGradientPlan {
  int index;
  Variant variant;
  Extents elements;  // Of the gradient.
  Extents owned;     // Its tiles.
  Extents summed;    // The tiles of scores behind each of those.
  int splits;
  int parts;  // Partial sums of each element: one a split, or one a warp of each split when queries are summed.

  int64_t blocks() const { return owned.count() * splits; }
};

BiasGradientPlan plan_bias_gradient(const Problem& problem, const ScoreView& gradient, const cuda::Device& device);

// Whether looking for tiles of the bias that hide their keys, or add nothing, is likely to repay the look.
bool should_summarize_bias(const Problem& problem);

}  // namespace sdpa_memeff::portable
