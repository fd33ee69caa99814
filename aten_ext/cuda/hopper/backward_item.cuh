// A backward pass's unit of work: one tile of keys, against its share of the queries of all the heads that use it.
#pragma once

#include "cuda/hopper/walk.cuh"

namespace sdpa_memeff::hopper {

struct BackwardItem : Item {
  int key_tile;
  bool ends_place;  // No further item follows from the same place in the schedule.
  int first_head;
  int slice;
  Candidates query_tiles;  // The same for each head.
};

// The `n`-th item of a place in the schedule. Each place has one, but under DqMode::block_sum one for each key tile.
template <int kQueryTile, int kKeyTile, bool kSliced>
SDPA_DEVICE BackwardItem find_backward_item(const BackwardArgs& args, Schedule::Place place, int n) {
  const plan::HopperBackward& plan = args.plan;
  const Problem& problem = args.params.problem;
  const int slice = kSliced ? plan.slices.remainder(place.slot) : 0;
  const int slot = kSliced ? plan.slices.quotient(place.slot) : place.slot;
  const int share = plan.query_splits.quotient(slot), owner = plan.head_splits.quotient(share);
  const int query_split = plan.query_splits.remainder(slot), head_split = plan.head_splits.remainder(share);
  const int key_head = plan.order.head_of(owner);

  // Under a causal mask the first tile is the longest, and should start first. But the last reaches any query tile
  // soonest, so an ordered dQ, which may only wait for items that started earlier, goes the other way.
  const int ranked = plan::is_ordered(plan.dq) ? plan.schedule.tiles - 1 - place.rank : place.rank;
  const passes::Work work =
      args.inputs.work ? args.inputs.work.entries[place.rank] : passes::Work{plan.order.batch_of(owner), ranked};
  const int batch = work.batch, key_tile = work.tile + n;
  const Sequence sequence = problem.sequence(batch);
  const Range keys{key_tile * kKeyTile, smaller((key_tile + 1) * kKeyTile, sequence.keys)};
  const Range tiles = args.inputs.summaries.ranges.query_tiles(tiles_of(sequence.queries_seeing_any(keys), kQueryTile),
                                                               batch, key_tile);
  Range inside = sequence.queries_seeing_all(keys);
  if (keys.end - keys.begin < kKeyTile) {
    inside = {0, 0};
  } else if (inside.end == sequence.queries && !problem.varlen) {
    inside.end = INT32_MAX;  // Rows past the end hide themselves, by their infinite logsumexp.
  }
  // All key tiles have the last query tile, so by walking backwards they read the same ones from the cache. An ordered
  // dQ needs the head start that walking forwards gives the later keys.
  const Candidates query_tiles{
      .first = plan::is_ordered(plan.dq) ? tiles.begin + query_split : tiles.end - 1 - query_split,
      .step = plan::is_ordered(plan.dq) ? +plan.query_splits : -plan.query_splits,
      .count = count_every(tiles, query_split, plan.query_splits),
      .inside = inside};
  const Item item{.batch = batch,
                  .key_head = key_head,
                  .split = head_split * plan.query_splits + query_split,
                  .sequence = sequence};
  const bool ends_place = plan.dq != plan::DqMode::block_sum || keys.end == sequence.keys;
  return {item,  key_tile,   ends_place, (key_head * plan.head_splits + head_split) * plan.heads_per_item,
          slice, query_tiles};
}

SDPA_DEVICE int content_flags(const BackwardArgs& args, const BackwardItem& item, int head, int query_tile,
                              int key_tile) {
  return content_flags(args.inputs, args.params.problem, item.batch, head, query_tile, key_tile);
}

// An item's candidates are its heads within its query tiles, so that the key tiles of a slot read the same rows at
// about the same time, however many query tiles each has. Calls use(head, query tile) for the n-th, after the stagger.
template <class Use>
SDPA_DEVICE auto with_candidate(const BackwardArgs& args, const BackwardItem& item, int n, Use use) {
  const Divisor& heads = args.plan.heads_per_item;
  const int within = args.plan.period.remainder(n), ahead = item.key_tile * args.plan.stagger;
  const int run =
      smaller<int>(args.plan.period, item.query_tiles.count * heads - (n - within));  // The last is shorter.
  if (ahead < run) n += within + ahead < run ? ahead : ahead - run;
  return use(item.first_head + heads.remainder(n), item.query_tiles.tile(heads.quotient(n)));
}

SDPA_DEVICE int count_visits(const BackwardArgs& args, const BackwardItem& item) {
  const auto inspect = [&](int head, int tile) { return content_flags(args, item, head, tile, item.key_tile); };
  return count_visits(args.inputs, item.query_tiles.count * args.plan.heads_per_item,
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
