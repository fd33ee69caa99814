// Which of the Hopper variants runs a call soonest.
#pragma once

#include "core/params.h"
#include "cuda/context.h"

namespace sdpa_memeff::plan {

// Indices into the tables of hopper_variants.h, or -1 where no variant can run the call.
int choose_forward_variant(const Problem& problem, bool trains, const cuda::Device& device);
int choose_backward_variant(const Problem& problem);

// How many keys a tile of `rows` queries visits, on average. A mask is taken to be causal.
int keys_visited(const Problem& problem, int rows);

// How many of the heads that share K and V can put their queries into one tile.
int heads_per_item(const Problem& problem, int query_tile);

inline bool may_skip_tiles(const Problem& problem) { return problem.mask || problem.band.bounded() || problem.packing; }

}  // namespace sdpa_memeff::plan
