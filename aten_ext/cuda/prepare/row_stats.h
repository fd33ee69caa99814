// The numbers that a backward pass needs for each query.
#pragma once

#include "core/row_epilogue.h"
#include "cuda/context.h"
#include "cuda/prepare/tally.h"
#include "cuda/tile/summary.h"

namespace sdpa_memeff::prepare {

struct RowStatsRequest {
  int query_tile;        // Rows are padded to a multiple of this, which is a multiple of 32.
  bool in_log2 = false;  // Give the logsumexp in log2 units.
  float large_logsumexp = kLargeLogsumexp;
  int key_tile = 0;  // With the summaries, this tells which tiles of keys visit a tile of queries.
  tile::Summaries summaries;
  bool clears_unvisited = false;  // Zero dQ in the tiles of queries that no keys visit.
  bool makes_tallies = false;     // For a relay in which blocks draw tickets.
  size_t zeroed_bytes = 0;        // Scratch to clear on the way; a multiple of 16.
};

struct RowStats {
  static constexpr int kShares = 128;

  StatView logsumexp;  // +inf in the padding, which makes its probabilities 0.
  StatView delta;      // rowsum(dO * O) - dLSE; 0 in the padding.
  // With a bias only. `residual` starts as zeros. The caller owes each row whose logsumexp is past `large_logsumexp`
  // its low_part(), and `large` tells for each of kShares shares of the rows whether it may hold such a row.
  StatView residual;
  bool* large = nullptr;
  float large_logsumexp = kLargeLogsumexp;
  Tally* tallies = nullptr;  // [batch, head, query tile]
  void* zeroed = nullptr;
};

RowStats compute_row_stats(const BackwardParams& params, const RowStatsRequest& request, const cuda::Context& context);

}  // namespace sdpa_memeff::prepare
