// What passes ask about the offsets of packed sequences.
#pragma once

#include "core/params.h"
#include "cuda/passes/pass.cuh"

namespace sdpa_memeff::passes {

SDPA_DEVICE bool ends_before_its_start(const Varlen& varlen, int batch) {
  const auto decreases = [&](const int32_t* starts) { return starts[batch + 1] < starts[batch]; };
  return decreases(varlen.query_starts) || (!varlen.key_counts && decreases(varlen.key_starts));
}

// Scratch memory for packed queries is counted in tiles. Sequence s starts at tile query_start / rows + s, which leaves
// each room to round up, in memory that follows the tokens and needs no running sum.
struct TileOwner {
  int batch;
  int tile;  // Among its own. It may have no such tile.

  // The whole warp asks about one place, and looks at 32 sequences at a time.
  SDPA_DEVICE static TileOwner of(int place, int rows, const Problem& problem) {
    const auto start_of = [&](int batch) {
      return clamp(problem.varlen.query_starts[batch], 0, problem.varlen.query_rows) / rows + batch;
    };
    int first = 0;
    for (int count = problem.batch; count > 1;) {
      const int step = ceil_div(count, 32), ahead = tile::lane_index() * step;
      const uint32_t started = __ballot_sync(tile::kAllLanes, ahead < count && start_of(first + ahead) <= place);
      const int passed = larger(__popc(started) - 1, 0) * step;
      first += passed;
      count = smaller(step, count - passed);
    }
    return {first, place - start_of(first)};
  }
};

}  // namespace sdpa_memeff::passes
