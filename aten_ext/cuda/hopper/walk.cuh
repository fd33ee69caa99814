// How a block's producer warp finds its items, and in each item the tiles that are worth a visit.
#pragma once

#include "cuda/hopper/args.h"
#include "cuda/hopper/pipeline.cuh"

namespace sdpa_memeff::hopper {

// The producer's note to the consumers about one tile of scores.
struct alignas(16) Visit {
  static constexpr int kVisible = 1;     // Without this, the tile is skipped.
  static constexpr int kEdge = 2;        // The band or the end of the keys crosses it.
  static constexpr int kMasked = 4;      // The mask's bits apply.
  static constexpr int kBiased = 8;      // The bias applies.
  static constexpr int kResiduals = 16;  // Some logsumexp in the call is large, so RowStats::residual applies.

  int flags;
  int tile;  // Along the axis that the item walks.
  int head;
  int turn;  // For an ordered dQ: the key tile that adds before this one, plus 1.
};

// What the mask and the bias have to say about a tile.
SDPA_DEVICE int content_flags(const Inputs& inputs, const Problem& problem, int batch, int head, int query_tile,
                              int key_tile) {
  using tile::TileState;
  const auto state = [&](const tile::TileSummary& summary, const ScoreView& view) {
    if (!summary) return view ? TileState::partial : TileState::full;
    return summary.states[summary.index(batch, head, query_tile, key_tile)];
  };
  const TileState mask = state(inputs.mask_tiles, problem.mask), bias = state(inputs.bias_tiles, problem.bias);
  if (mask == TileState::empty || bias == TileState::empty) return 0;
  return Visit::kVisible | (mask == TileState::partial ? Visit::kMasked : 0) |
         (bias == TileState::partial ? Visit::kBiased : 0);
}

// The tiles of this size that a range touches.
SDPA_DEVICE Range tiles_of(Range range, int size) {
  return range.end > range.begin ? Range{range.begin / size, ceil_div(range.end, size)} : Range{0, 0};
}

// The lanes look at 32 candidates at a time: inspect(n) gives the Visit of candidate n.
template <class Inspect>
SDPA_DEVICE int count_visits(const Inputs& inputs, int candidates, Inspect inspect) {
  if (!inputs.mask_tiles && !inputs.bias_tiles) return candidates;
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < candidates; first += 32) {
    const int n = first + tile::lane_index();
    count += __popc(__ballot_sync(tile::kAllLanes, n < candidates && inspect(n).flags));
  }
  return count;
}

// Calls load(visit) in lane 0 for each visible candidate, in order.
template <class Inspect, class Load>
SDPA_DEVICE void for_each_visit(int candidates, Inspect inspect, Load load) {
#pragma unroll 1
  for (int first = 0; first < candidates; first += 32) {
    const int n = first + tile::lane_index();
    const Visit mine = n < candidates ? inspect(n) : Visit{};
    for (uint32_t pending = __ballot_sync(tile::kAllLanes, mine.flags); pending; pending &= pending - 1) {
      const auto from_owner = [&](int value) { return __shfl_sync(tile::kAllLanes, value, __ffs(pending) - 1); };
      const Visit visit{from_owner(mine.flags), from_owner(mine.tile), from_owner(mine.head), from_owner(mine.turn)};
      if (tile::lane_index() == 0) load(visit);
    }
  }
}

// Calls run(place) for each item that falls to this block. The whole warp must call this.
template <class Run>
SDPA_DEVICE void for_each_item(const plan::Schedule& schedule, int* next_item, Run run) {
  const auto draw = [&](int fixed) {
    return schedule.dynamic ? uniform(tile::lane_index() == 0 ? atomicAdd(next_item, 1) : 0) : fixed;
  };
#pragma unroll 1
  for (int item = draw(blockIdx.x); item < schedule.items(); item = draw(item + gridDim.x)) run(schedule.place(item));
}

}  // namespace sdpa_memeff::hopper
