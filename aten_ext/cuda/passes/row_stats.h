// The numbers that a backward pass needs for each query.
#pragma once

#include "core/row_epilogue.h"
#include "cuda/context.h"
#include "cuda/passes/dq_semaphore.h"
#include "cuda/tile/summary.h"

namespace sdpa_memeff::passes {

// See dq_setup.cuh.
struct DqSetup {
  tile::TileShape shape;
  tile::Summaries summaries;
  DqSemaphore* semaphores = nullptr;  // One for each tile of RowStats, to be told how many visitors to expect.
  bool clears_unvisited = false;      // Zero dQ in the tiles of queries that no keys visit.
  void* zeroed = nullptr;             // Scratch to clear.
  size_t zeroed_bytes = 0;            // A multiple of 16.
};

// Log2 units would round a large logsumexp too coarsely, or overflow. This stands for such a one, and acts as 0.
inline constexpr float kWithheldLse = 0x1p-100f;

struct RowStatsRequest {
  int query_tile;        // Rows are padded to a multiple of this, a power of two from 32 up.
  bool in_log2 = false;  // Give the logsumexp in log2 units, or kWithheldLse.
  float large_logsumexp = kLargeLogsumexp;
  DqSetup dq;
};

// Each sequence's numbers start on a tile. See TileOwner for packed ones.
struct RowStats {
  static constexpr int kShares = 128;

  StatView logsumexp;  // +inf in the padding, which makes its probabilities 0.
  StatView delta;      // rowsum(dO * O) - dLSE; 0 in the padding.
  // With a bias only. It starts as zeros, and the caller owes each row that is past `large_logsumexp` a refine_row().
  StatView lse_low;
  StatView grad_sinks;  // May be absent.
  // With a bias, or in log2 units: for each of kShares shares of the rows, whether it may hold such a row.
  bool* large = nullptr;
  float large_logsumexp = kLargeLogsumexp;
};

// How many tiles RowStats has.
int64_t count_stat_tiles(const Problem& problem, int query_tile);

// Also writes grad_sinks.
RowStats compute_row_stats(const BackwardParams& params, const RowStatsRequest& request, const cuda::Context& context);

}  // namespace sdpa_memeff::passes
