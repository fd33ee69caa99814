// A tile of -1e4 weighs nothing only if no score can make up for it. This pass proves that, or has such tiles visited.
#pragma once

#include "cuda/passes/tile_grid.cuh"

namespace sdpa_memeff::passes {

inline constexpr float kScoreBound = 3400.f;

// A summary's tiles that are TileState::below_8192.
struct LowTiles {
  int count;
  int revoked;  // Starts at 0. The first block to find a long row sets it, and makes the tiles partial.
};

// Makes those tiles partial unless the lengths of the rows of Q and K keep every score within kScoreBound. It does so
// too if they are too few to pay for reading Q and K.
void visit_low_tiles_unless_bounded(const Problem& problem, const TileGrid& grid, const tile::TileSummary& summary,
                                    LowTiles* low, float scores_per_row, const cuda::Context& context);

}  // namespace sdpa_memeff::passes
