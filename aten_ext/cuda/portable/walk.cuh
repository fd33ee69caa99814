// Which tiles a block owns, and which it visits.
#pragma once

#include "cuda/passes/pass.cuh"
#include "cuda/portable/args.h"

namespace sdpa_memeff::portable {

// This block's digits in a Grid.
struct Place {
  int slice, split, tile, head, batch;

  SDPA_DEVICE Place(const Grid& grid, const passes::WorkList& list, bool of_queries) : tile(-1) {
    passes::Digits digits{blockIdx.x};
    slice = digits.take(grid.slices);
    split = digits.take(grid.splits);
    const int item = static_cast<int>(digits.rest), ranks = list ? *list.count : grid.tiles;
    if (item >= ranks * grid.schedule.slots) return;
    const auto [slot, rank] = grid.schedule.place(item, ranks);
    head = grid.order.head_of(slot);
    // Under a causal mask the last queries have the most keys, so their tiles come first.
    const passes::Work work =
        list ? list.entries[rank] : passes::Work{grid.order.batch_of(slot), of_queries ? ranks - 1 - rank : rank};
    batch = work.batch;
    tile = work.tile;
  }

  SDPA_DEVICE bool has_work() const { return tile >= 0; }
};

// What a block finds out about a tile before it goes there.
struct Look {
  tile::TileState state;  // Of the summary.
  bool on_edge = false;   // The band, the ranges or the end of the sequence may hide a part of it.
  // Its scores are just its products, and all of them count. Most tiles of most calls are so, and a warp that knows it
  // has a short way through them.
  bool plain = false;
};

// `inside` is whether position alone shows the whole tile.
SDPA_DEVICE Look look_at_tile(const Scoring& scoring, int batch, int head, int query_tile, int key_tile, bool inside) {
  const tile::TileState ranges = scoring.ranges.state(batch, query_tile, key_tile);
  if (ranges == tile::TileState::empty) return {ranges};
  const tile::TileState state = scoring.summary.state(batch, head, query_tile, key_tile);
  const bool on_edge = !inside || ranges != tile::TileState::full;
  return {state, on_edge,
          scoring.allows_plain_tiles && !on_edge && (state == tile::TileState::full || !scoring.problem.mask)};
}

SDPA_DEVICE bool covers_tile(Range range, int tile, int size) {
  return range.begin <= tile * size && (tile + 1) * size <= range.end;
}

template <class Index>
struct Visit {
  Index index;  // Negative after the last tile.
  bool partial;
  bool on_edge;
  int plain_tiles;  // If not 0, this stands for so many steps of the walk.

  SDPA_DEVICE explicit operator bool() const { return index >= 0; }
};

// Goes through begin, begin + stride, ... below `end`, and leaves out each index whose tile is empty. A warp looks at
// 32 tiles at a time, so a long run of empty tiles costs little. All the warps of a block walk alike.
template <class Index, class LookAt>
class Walk {
 public:
  SDPA_DEVICE Walk(Index begin, Index end, int stride, LookAt look_at)
      : window_(begin - 32 * stride), end_(end), stride_(stride), look_at_(look_at) {}

  // With kInRuns, plain tiles that follow each other make one visit.
  template <bool kInRuns = false>
  SDPA_DEVICE Visit<Index> next() {
    while (!pending_) {
      window_ += 32 * stride_;
      if (window_ >= end_) return {-1};
      const Index index = window_ + tile::lane_index() * stride_;
      const Look look = index < end_ ? look_at_(index) : Look{tile::TileState::empty};
      pending_ = __ballot_sync(tile::kAllLanes, look.state != tile::TileState::empty);
      partial_ = __ballot_sync(tile::kAllLanes, look.state == tile::TileState::partial);
      on_edge_ = __ballot_sync(tile::kAllLanes, look.on_edge);
      if constexpr (kInRuns) plain_ = __ballot_sync(tile::kAllLanes, look.plain);
    }
    const int lane = __ffs(pending_) - 1;
    const uint32_t bit = 1u << lane, run = plain_ & ~(plain_ + bit);  // The carry goes as far as the run.
    pending_ &= ~(bit | run);
    return {window_ + lane * stride_, (partial_ & bit) != 0, (on_edge_ & bit) != 0, __popc(run)};
  }

 private:
  Index window_;
  Index end_;
  int stride_;
  LookAt look_at_;
  uint32_t pending_ = 0;  // One bit for each index of the window.
  uint32_t partial_ = 0;
  uint32_t on_edge_ = 0;
  uint32_t plain_ = 0;
};

}  // namespace sdpa_memeff::portable
