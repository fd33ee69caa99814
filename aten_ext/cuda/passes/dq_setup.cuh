// What the Hopper backward kernel needs done to dQ beforehand. It rides in the launch that makes the row statistics.
#pragma once

#include "cuda/passes/pass.cuh"
#include "cuda/passes/row_stats.h"

namespace sdpa_memeff::passes {

// A block clears so many 16-byte chunks.
SDPA_DEVICE void clear_share(const DqSetup& setup, int64_t chunks) {
  const int64_t first = block_from_the_end() * chunks;
  const int64_t end = smaller<int64_t>(first + chunks, setup.zeroed_bytes / sizeof(uint4));
  for (int64_t chunk = first + threadIdx.x; chunk < end; chunk += kThreads) {
    static_cast<uint4*>(setup.zeroed)[chunk] = make_uint4(0, 0, 0, 0);
  }
}

// The key tiles that visit a tile of queries. The whole warp must ask about the same one.
SDPA_DEVICE int count_visitors(const DqSetup& setup, const Sequence& sequence, int batch, int head, int query_tile) {
  const Range tiles = setup.summaries.key_tiles(sequence, batch, query_tile, setup.shape);
  if (!setup.summaries) return tiles.end - tiles.begin;
  int visitors = 0;
  for (int key_tile = tiles.begin + tile::lane_index(); key_tile < tiles.end; key_tile += 32) {
    visitors += !setup.summaries.states(batch, head, query_tile, key_tile).skipped();
  }
  return __reduce_add_sync(tile::kAllLanes, visitors);
}

// A quad calls this for each row, padding included. A warp's rows lie in one tile.
template <DType kType>
SDPA_DEVICE void set_up_row(const DqSetup& setup, const BackwardParams& params, const RowStats& stats,
                            const Sequence& sequence, int batch, int head, int query) {
  if (!setup.semaphores && !setup.clears_unvisited) return;
  const Problem& problem = params.problem;
  const int tile = query / setup.shape.queries, in_tile = query % setup.shape.queries;
  const bool owns_semaphore = setup.semaphores && in_tile < 8;
  if (!setup.clears_unvisited && !owns_semaphore) return;

  const int visitors = count_visitors(setup, sequence, batch, head, tile);
  if (owns_semaphore && tile::lane_index() == 0) {
    const int64_t first = stats.delta.offset(batch, head, sequence.query_start) / setup.shape.queries;
    setup.semaphores[first + tile] = DqSemaphore::expecting(visitors);
  }
  if (!setup.clears_unvisited || visitors > 0 || query >= sequence.queries) return;
  using Chunk = tile::Chunk<kType>;
  auto* row = params.grad_query.row<tile::Element<kType>>(batch, head, sequence.query_start + query);
  for (int channel = threadIdx.x % 4 * Chunk::kCount; channel < problem.head_dim; channel += 4 * Chunk::kCount) {
    Chunk{}.store(row + channel);
  }
}

}  // namespace sdpa_memeff::passes
