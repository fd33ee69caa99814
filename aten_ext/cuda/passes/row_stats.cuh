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

// Given the row's total anew, stores the low part of its logsumexp if that is large, and amends what depends on it.
SDPA_DEVICE void refine_row(const RowStats& stats, const Problem& problem, const RowTotal& total, int batch, int head,
                            int query_start, int query) {
  const auto own = [&](const StatView& view) -> float& { return view.row(batch, head, query_start)[query]; };
  const float logsumexp = own(stats.logsumexp);
  if (!is_large(logsumexp, stats.large_logsumexp)) return;
  const float low = low_part(logsumexp, total, problem, batch, head);
  own(stats.lse_low) = low;
  if (stats.grad_sinks)
    own(stats.grad_sinks) = grad_sink(problem.sinks.at(batch, head), logsumexp, own(stats.delta), low);
}

}  // namespace sdpa_memeff::passes
