// A forward pass's unit of work: one tile of queries, against its share of the keys.
#pragma once

#include "cuda/hopper/walk.cuh"

namespace sdpa_memeff::hopper {

struct ForwardItem : Item {
  int head;  // The first, when several share the tile.
  int query_tile;
  int slice;

  SDPA_DEVICE Range queries(int tile_size) const {
    return {query_tile * tile_size, smaller((query_tile + 1) * tile_size, sequence.queries)};
  }
};

SDPA_DEVICE ForwardItem find_forward_item(const ForwardArgs& args, Schedule::Place place) {
  const plan::HopperForward& plan = args.plan;
  const int share = plan.value_slices.quotient(place.slot), owner = plan.key_splits.quotient(share);
  const int batch = plan.order.batch_of(owner), head = plan.order.head_of(owner) * plan.heads_per_item;
  const Item item{.batch = batch,
                  .key_head = plan.group.quotient(head),
                  .split = plan.key_splits.remainder(share),
                  .sequence = args.params.problem.sequence(batch)};
  // Under a causal mask, the last tile is the longest.
  return {item, head, plan.schedule.tiles - 1 - place.rank, plan.value_slices.remainder(place.slot)};
}

SDPA_DEVICE Candidates key_tiles(const ForwardArgs& args, const ForwardItem& item, int query_tile, int key_tile) {
  const Range tiles = item.sequence.key_tiles_seen_by(item.query_tile, query_tile, key_tile);
  return {.first = tiles.begin + item.split,
          .step = args.plan.key_splits,
          .count = count_every(tiles, item.split, args.plan.key_splits),
          .inside = item.sequence.keys_seen_by_all(item.queries(query_tile))};
}

}  // namespace sdpa_memeff::hopper
