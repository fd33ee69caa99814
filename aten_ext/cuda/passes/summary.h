// Sorts the tiles of a mask, a bias or ranges into empty, full and partial, once for all the heads and samples that
// share it.
#pragma once

#include "core/params.h"
#include "cuda/context.h"
#include "cuda/tile/summary.h"

namespace sdpa_memeff::passes {

// Both also zero `*counter`, if given, which saves the kernel that follows a launch for that.
tile::TileSummary summarize_mask(const Problem& problem, tile::TileShape shape, const cuda::Context& context,
                                 int* counter = nullptr);

// The bias must have aligned rows (see has_aligned_rows). For `scores_per_row`, see plan::BiasSummary.
tile::TileSummary summarize_bias(const Problem& problem, tile::TileShape shape, float scores_per_row,
                                 const cuda::Context& context, int* counter = nullptr);

tile::RangeSummary summarize_ranges(const Problem& problem, tile::TileShape shape, const cuda::Context& context);

}  // namespace sdpa_memeff::passes
