// How a block's producer warp finds its items, and in each item the tiles that are worth a visit.
#pragma once

#include "cuda/hopper/args.h"
#include "cuda/hopper/pipeline.cuh"
#include "cuda/ptx/global.cuh"

namespace sdpa_memeff::hopper {

// The producer's note to the consumers about one tile of scores.
struct alignas(16) Visit {
  static constexpr int kVisible = 1;    // Without this, the tile is skipped.
  static constexpr int kEdge = 2;       // The band or the end of the keys crosses it.
  static constexpr int kMasked = 4;     // The mask's bits apply.
  static constexpr int kBiased = 8;     // The bias applies.
  static constexpr int kLargeLse = 16;  // Some logsumexp in the call is large, so it has a low part or is withheld.
  // Where a sum for dQ is a block's own, or fused: whether other visits add to it before this one, and after it.
  static constexpr int kResumed = 32;
  static constexpr int kContinued = 64;
  static constexpr int kRanged = 128;  // The queries' ranges apply.
  static constexpr int kHides = kEdge | kMasked | kRanged;

  int flags;
  int tile;  // Along the axis that the item walks.
  int head;
  int mask_tile;  // With kMasked: its index in the summary.
};

// By a vote, which shows the compiler that the warp stays together.
SDPA_DEVICE bool has_any(int flags, int wanted) { return __any_sync(tile::kAllLanes, flags & wanted); }

// What the items of both passes have in common.
struct Item {
  int visits;  // Tiles that it walks over; negative after the block's last item.
  int batch;
  int key_head;
  int split;
  Sequence sequence;

  SDPA_DEVICE TensorMap::Origin query_origin(const TensorMap& map) const {
    return map.origin(batch, sequence.query_start, sequence.queries);
  }
  SDPA_DEVICE TensorMap::Origin key_origin(const TensorMap& map) const {
    return map.origin(batch, sequence.key_start, sequence.keys);
  }
};

// The call and its summaries, less what the block's form was compiled without.
template <class Block, class Args>
SDPA_DEVICE Problem problem_of(const Args& args) {
  return plan::narrowed<Block::kFeatures, Block::kType>(args.params.problem);
}

template <class Block, class Args>
SDPA_DEVICE tile::Summaries summaries_of(const Args& args) {
  tile::Summaries summaries = args.inputs.summaries;
  if (!(Block::kFeatures & plan::feature::bias)) summaries.bias = {};
  if (!(Block::kFeatures & plan::feature::ranges)) summaries.ranges = {};
  return summaries;
}

// What the mask, the bias and the ranges have to say about a tile.
template <class Block, class Args>
SDPA_DEVICE int content_flags(const Args& args, int batch, int head, int query_tile, int key_tile) {
  const Problem problem = problem_of<Block>(args);
  const auto states = summaries_of<Block>(args).states(batch, head, query_tile, key_tile);
  if (states.skipped()) return 0;
  return Visit::kVisible | (problem.mask && states.mask == tile::TileState::partial ? Visit::kMasked : 0) |
         (problem.bias && states.bias == tile::TileState::partial ? Visit::kBiased : 0) |
         (states.ranges == tile::TileState::partial ? Visit::kRanged : 0);
}

// Completes a visit to a masked tile, whose bits are kWords long. They start for the L1 cache now, because a consumer
// has nothing to do while it waits for them.
template <int kWords>
SDPA_DEVICE void find_mask_tile(Visit& visit, const tile::TileSummary& mask, int batch, int head, int query_tile,
                                int key_tile) {
  if (!has_any(visit.flags, Visit::kMasked)) return;
  visit.mask_tile = static_cast<int>(mask.index(batch, head, query_tile, key_tile));
  constexpr int kSectorWords = 8;
  const uint32_t* bits = mask.bits + int64_t{visit.mask_tile} * kWords + tile::lane_index() * kSectorWords;
  static_assert(kWords % (32 * kSectorWords) == 0, "each lane takes as many sectors");
#pragma unroll
  for (int word = 0; word < kWords; word += 32 * kSectorWords) ptx::prefetch(bits + word);
}

// A run of tiles along one axis, and which of them need no masking by position.
struct Candidates {
  int first;
  int step;
  int count;
  Range inside;  // In positions.

  SDPA_DEVICE int tile(int n) const { return first + n * step; }

  SDPA_DEVICE int edge_flag(int tile, int size) const {
    return tile * size < inside.begin || (tile + 1) * size > inside.end ? Visit::kEdge : 0;
  }
};

// The lanes look at 32 of `count` candidates at a time. inspect(n) is 0 for one to skip.
template <class Inspect>
SDPA_DEVICE int count_visits(const tile::Summaries& summaries, int count, Inspect inspect) {
  if (!summaries) return count;
  int visits = 0;
#pragma unroll 1
  for (int base = 0; base < count; base += 32) {
    const int n = base + tile::lane_index();
    visits += __popc(__ballot_sync(tile::kAllLanes, n < count && inspect(n)));
  }
  return visits;
}

// Calls visit(n, what inspect gave) in the whole warp, in order.
template <class Inspect, class Visitor>
SDPA_DEVICE void for_each_visit(int count, Inspect inspect, Visitor visit) {
#pragma unroll 1
  for (int base = 0; base < count; base += 32) {
    const int n = base + tile::lane_index(), found = n < count ? inspect(n) : 0;
#pragma unroll 1
    for (uint32_t pending = __ballot_sync(tile::kAllLanes, found); pending; pending &= pending - 1) {
      const int lane = __ffs(pending) - 1;
      visit(base + lane, __shfl_sync(tile::kAllLanes, found, lane));
    }
  }
}

// Every step-th tile of `tiles`, leaving out the first `skipped`.
SDPA_DEVICE int count_every(Range tiles, int skipped, int step) {
  const uint32_t left = larger(tiles.end - tiles.begin - skipped, 0);
  return step == 1 ? left : ceil_div<uint32_t>(left, step);
}

// The items that fall to this block.
class ItemQueue {
 public:
  SDPA_DEVICE ItemQueue(const Schedule& schedule, const Inputs& inputs)
      : schedule_(schedule), inputs_(inputs), item_(blockIdx.x - gridDim.x) {
    request();
  }

  // Call this once between takes: early enough to hide the atomic's latency, late enough to leave the item to a block
  // that is free sooner.
  SDPA_DEVICE void request() {
    item_ += gridDim.x;
    if (schedule_.dynamic && tile::lane_index() == 0) item_ = atomicAdd(inputs_.next_item, 1);
  }

  SDPA_DEVICE bool take(Schedule::Place& place) {
    item_ = uniform(item_);
    const int ranks = inputs_.work ? uniform(*inputs_.work.count) : schedule_.tiles;
    if (item_ >= ranks * schedule_.slots) return false;
    place = schedule_.place(item_, ranks);
    return true;
  }

 private:
  const Schedule& schedule_;
  const Inputs& inputs_;
  int item_;
};

}  // namespace sdpa_memeff::hopper
