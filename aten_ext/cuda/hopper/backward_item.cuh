// A backward pass's unit of work: one tile of keys, against its share of the queries of all the heads that use it.
#pragma once

#include "cuda/hopper/walk.cuh"

namespace sdpa_memeff::hopper {

struct BackwardItem : Item {
  int key_tile;
  bool ends_place;  // No further item follows from the same place in the schedule.
  int first_head;
  int slice;
  int rotation;            // Of its visits. See HopperBackward::stagger.
  Candidates query_tiles;  // The same for each head.
};

// The `n`-th item of a place in the schedule. Each place has one, but under DqMode::block_sum one for each key tile.
template <class Block>
SDPA_DEVICE BackwardItem find_backward_item(const BackwardArgs& args, Schedule::Place place, int n) {
  constexpr int kQueryTile = Block::kQueryTile, kKeyTile = Block::kKeyTile;
  const plan::HopperBackward& plan = args.plan;
  const Problem& problem = args.params.problem;
  const int slice = Block::kChunked ? plan.slices.remainder(place.slot) : 0;
  const int slot = Block::kChunked ? plan.slices.quotient(place.slot) : place.slot;
  const int share = plan.query_splits.quotient(slot), owner = plan.head_splits.quotient(share);
  const int query_split = plan.query_splits.remainder(slot), head_split = plan.head_splits.remainder(share);
  const int key_head = plan.order.head_of(owner);

  // The first tile of keys starts first. Under a causal mask it is the longest, and an ordered dQ waits for it.
  const passes::Work work =
      args.inputs.work ? args.inputs.work.entries[place.rank] : passes::Work{plan.order.batch_of(owner), place.rank};
  const int batch = work.batch, key_tile = work.tile + n;
  const Sequence sequence = problem.sequence(batch);
  const Range keys{key_tile * kKeyTile, smaller((key_tile + 1) * kKeyTile, sequence.keys)};
  const Range tiles = summaries_of<Block>(args).ranges.query_tiles(
      tiles_of(sequence.queries_seeing_any(keys), kQueryTile), batch, key_tile);
  Range inside = sequence.queries_seeing_all(keys);
  if (keys.end - keys.begin < kKeyTile) {
    inside = {0, 0};
  } else if (inside.end == sequence.queries && !problem.varlen) {
    inside.end = INT32_MAX;  // Rows past the end hide themselves, by their infinite logsumexp.
  }
  // Without a window all key tiles have the last query tile, so by walking backwards they read the same ones from the
  // cache.
  const Candidates query_tiles{.first = tiles.end - 1 - query_split,
                               .step = -plan.query_splits,
                               .count = count_every(tiles, query_split, plan.query_splits),
                               .inside = inside};
  int rotation = key_tile * plan.stagger;
  if (plan.aligns_windows) {
    const int visits = larger(query_tiles.count * plan.heads_per_item, 1);
    const int passed_over = (ceil_div(sequence.queries, kQueryTile) - tiles.end) * plan.heads_per_item;
    rotation = (rotation - passed_over) % visits;
    rotation += rotation < 0 ? visits : 0;
  }
  const Item item{.batch = batch,
                  .key_head = key_head,
                  .split = head_split * plan.query_splits + query_split,
                  .sequence = sequence};
  const bool ends_place = plan.dq != plan::DqMode::block_sum || keys.end == sequence.keys;
  const int first_head = (key_head * plan.head_splits + head_split) * plan.heads_per_item;
  return {item, key_tile, ends_place, first_head, slice, rotation, query_tiles};
}

// An item's candidates are its heads within its query tiles, so that the key tiles of a slot read the same rows at
// about the same time, however many query tiles each has. Calls use(head, query tile) for the n-th, after the rotation.
template <class Use>
SDPA_DEVICE auto with_candidate(const BackwardArgs& args, const BackwardItem& item, int n, Use use) {
  const Divisor& heads = args.plan.heads_per_item;
  const int within = args.plan.period.remainder(n), ahead = item.rotation;
  const int run =
      smaller<int>(args.plan.period, item.query_tiles.count * heads - (n - within));  // The last is shorter.
  if (ahead < run) n += within + ahead < run ? ahead : ahead - run;
  return use(item.first_head + heads.remainder(n), item.query_tiles.tile(heads.quotient(n)));
}

template <class Block>
SDPA_DEVICE int count_visits(const BackwardArgs& args, const BackwardItem& item) {
  const auto inspect = [&](int head, int tile) {
    return content_flags<Block>(args, item.batch, head, tile, item.key_tile);
  };
  return count_visits(summaries_of<Block>(args), item.query_tiles.count * args.plan.heads_per_item,
                      [&](int n) { return with_candidate(args, item, n, inspect); });
}

// Calls visit(head, query tile, what inspect(head, query tile) gave) for each visit of an item, in the whole warp.
template <class Inspect, class Visitor>
SDPA_DEVICE void for_each_visit(const BackwardArgs& args, const BackwardItem& item, Inspect inspect, Visitor visit) {
  for_each_visit(
      item.query_tiles.count * args.plan.heads_per_item, [&](int n) { return with_candidate(args, item, n, inspect); },
      [&](int n, int found) { with_candidate(args, item, n, [&](int head, int tile) { visit(head, tile, found); }); });
}

}  // namespace sdpa_memeff::hopper
