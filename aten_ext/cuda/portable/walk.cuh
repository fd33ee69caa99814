// Which tiles a block owns, and which it visits.
#pragma once

#include "cuda/passes/pass.cuh"
#include "cuda/portable/args.h"

namespace sdpa_memeff::portable {

// This block's digits in a Grid.
struct Place {
  int slice, split, tile, head, batch;

  // Under a causal mask the last queries have the most keys, so their tiles come first.
  SDPA_DEVICE Place(const Grid& grid, const passes::WorkList& list, bool of_queries) {
    passes::Digits digits{blockIdx.x};
    slice = digits.take(grid.slices);
    split = digits.take(grid.splits);
    tile = digits.take(grid.tiles);
    head = digits.take(grid.heads);
    batch = static_cast<int>(digits.rest);
    if (!list) {
      tile = of_queries ? grid.tiles - 1 - tile : tile;
    } else if (tile < *list.count) {
      batch = list.entries[tile].batch;
      tile = list.entries[tile].tile;
    } else {
      tile = -1;
    }
  }

  SDPA_DEVICE bool has_work() const { return tile >= 0; }
};

template <class Index>
struct Visit {
  Index index;  // Negative after the last tile.
  bool partial;

  SDPA_DEVICE explicit operator bool() const { return index >= 0; }
};

// Goes through begin, begin + stride, ... below `end`, and leaves out each index whose tile is empty. A warp looks up
// 32 states at a time, so a long run of empty tiles costs little. All the warps of a block walk alike.
template <class Index, class StateOf>
class Walk {
 public:
  SDPA_DEVICE Walk(Index begin, Index end, int stride, StateOf state_of)
      : window_(begin - 32 * stride), end_(end), stride_(stride), state_of_(state_of) {}

  SDPA_DEVICE Visit<Index> next() {
    while (!pending_) {
      window_ += 32 * stride_;
      if (window_ >= end_) return {-1, false};
      const Index index = window_ + tile::lane_index() * stride_;
      const tile::TileState state = index < end_ ? state_of_(index) : tile::TileState::empty;
      pending_ = __ballot_sync(tile::kAllLanes, state != tile::TileState::empty);
      partial_ = __ballot_sync(tile::kAllLanes, state == tile::TileState::partial);
    }
    const int lane = __ffs(pending_) - 1;
    pending_ &= pending_ - 1;
    return {window_ + lane * stride_, (partial_ >> lane & 1) != 0};
  }

 private:
  Index window_;
  Index end_;
  int stride_;
  StateOf state_of_;
  uint32_t pending_ = 0;  // One bit for each index of the window.
  uint32_t partial_ = 0;
};

}  // namespace sdpa_memeff::portable
