// A tile of -1e4 weighs nothing only if no score can make up for it. This pass proves that, or has such tiles visited.
#pragma once

#include "cuda/prepare/tile_grid.cuh"

namespace sdpa_memeff::prepare {

inline constexpr float kScoreBound = 3400.f;

struct LowTiles {
  int count;
  int revoked;  // Starts at 0. Set by the one block that sees to it.
};

// Turns the summary's `low` tiles into partial ones unless the lengths of the rows of Q
// and K keep every score within kScoreBound. It does so too if they are too few to pay for reading Q and K.
void visit_low_tiles_unless_bounded(const Problem& problem, const TileGrid& grid, const tile::TileSummary& summary,
                                    LowTiles* low, const cuda::Context& context);

}  // namespace sdpa_memeff::prepare
