// What a kernel asks of the row statistics.
#pragma once

#include "cuda/passes/row_stats.h"
#include "cuda/tile/fragment.cuh"

namespace sdpa_memeff::passes {

// Whether some row may have a large logsumexp. The whole warp must ask.
SDPA_DEVICE bool any_large(const RowStats& stats) {
  static_assert(RowStats::kShares == 32 * sizeof(uint32_t), "a lane reads four flags");
  return __any_sync(tile::kAllLanes, stats.large && reinterpret_cast<const uint32_t*>(stats.large)[tile::lane_index()]);
}

}  // namespace sdpa_memeff::passes
