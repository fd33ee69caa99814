// A forward pass's unit of work: one tile of queries, against its share of the keys.
#pragma once

#include "cuda/hopper/walk.cuh"

namespace sdpa_memeff::hopper {

struct ForwardItem : Item {
  int head;  // The first, when several share the tile.
  int query_tile;
  int slice;
  int splits;  // Of its keys.

  SDPA_DEVICE Range queries(int tile_size) const {
    return {query_tile * tile_size, smaller((query_tile + 1) * tile_size, sequence.queries)};
  }
};

SDPA_DEVICE ForwardItem find_forward_item(const ForwardArgs& args, Schedule::Place place) {
  const plan::HopperForward& plan = args.plan;
  const int share = plan.value_slices.quotient(place.slot), owner = plan.key_splits.quotient(share);
  const int head = plan.order.head_of(owner) * plan.heads_per_item;
  // Under a causal mask, the last tile is the longest.
  const passes::Work work = args.inputs.work
                                ? args.inputs.work.entries[place.rank]
                                : passes::Work{plan.order.batch_of(owner), plan.schedule.tiles - 1 - place.rank};
  // At most one of the plan and the list splits the keys.
  const Item item{.batch = work.batch,
                  .key_head = plan.group.quotient(head),
                  .split = plan.key_splits.remainder(share) + work.split,
                  .sequence = args.params.problem.sequence(work.batch)};
  return {item, head, work.tile, plan.value_slices.remainder(place.slot), plan.key_splits * work.splits};
}

template <class Block>
SDPA_DEVICE Candidates key_tiles(const ForwardArgs& args, const ForwardItem& item) {
  const Range tiles = summaries_of<Block>(args).key_tiles(item.sequence, item.batch, item.query_tile,
                                                          {Block::kQueryTile, Block::kKeyTile});
  return {.first = tiles.begin + item.split,
          .step = item.splits,
          .count = count_every(tiles, item.split, item.splits),
          .inside = item.sequence.keys_seen_by_all(item.queries(Block::kQueryTile))};
}

}  // namespace sdpa_memeff::hopper
