// The forward kernel's producer warp: it picks the items, skips hidden key tiles, and loads the others.
#pragma once

#include "cuda/hopper/forward_block.cuh"

namespace sdpa_memeff::hopper {

template <class Block>
class ForwardProducer {
 public:
  SDPA_DEVICE ForwardProducer(const ForwardArgs& args, Block& block) : args_(args), block_(block) {}

  SDPA_DEVICE void run() {
    if (!args_.replay.residual || *args_.replay.any_large) {
      for_each_item(args_.plan.schedule, args_.inputs.next_item, [&](plan::Schedule::Place place) { produce(place); });
    }
    if (tile::lane_index() == 0) block_.items.send(counts_.items, {.visits = -1});
  }

 private:
  SDPA_DEVICE const Problem& problem() const { return args_.params.problem; }

  SDPA_DEVICE ForwardItem find_item(plan::Schedule::Place place) const {
    const plan::HopperForward& plan = args_.plan;
    const uint32_t stream = place.stream, share = stream / plan.value_slices, owner = share / plan.key_splits;
    const int batch = plan.order.batch_of(owner);
    return {.batch = batch,
            .head = plan.order.head_of(owner) * plan.heads_per_item,
            .query_tile = plan.schedule.tiles - 1 - place.rank,  // Under a causal mask, the last is the longest.
            .split = static_cast<int>(share % plan.key_splits),
            .slice = static_cast<int>(stream % plan.value_slices),
            .sequence = problem().sequence(batch)};
  }

  SDPA_DEVICE bool has_large_logsumexp(const ForwardItem& item, Range queries) const {
    const float* logsumexp = args_.replay.logsumexp.row(item.batch * problem().heads + item.head);
    bool large = false;
    for (int query = queries.begin + tile::lane_index(); query < queries.end; query += 32) {
      large |= fabsf(logsumexp[query]) > kLargeLogsumexp;
    }
    return __any_sync(tile::kAllLanes, large);
  }

  SDPA_DEVICE void produce(plan::Schedule::Place place) {
    ForwardItem item = find_item(place);
    const int first_query = item.query_tile * Block::kQueryTile;
    const Range queries{first_query, smaller(first_query + Block::kQueryTile, item.sequence.queries)};
    if (args_.replay.residual && !has_large_logsumexp(item, queries)) return;

    const int step = args_.plan.key_splits;
    const Range tiles = tiles_of(item.sequence.keys_seen_by_any(queries), Block::kKeyTile);
    const Range inside = item.sequence.keys_seen_by_all(queries);
    const int first_tile = tiles.begin + item.split;
    const int candidates = queries.end > queries.begin ? ceil_div(tiles.end - first_tile, step) : 0;
    const auto inspect = [&](int n) {
      const int tile = first_tile + n * step;
      const int flags = content_flags(args_.inputs, problem(), item.batch, item.head, item.query_tile, tile);
      const bool edge = tile * Block::kKeyTile < inside.begin || (tile + 1) * Block::kKeyTile > inside.end;
      return Visit{.flags = flags && edge ? flags | Visit::kEdge : flags, .tile = tile};
    };

    item.visits = count_visits(args_.inputs, candidates, inspect);
    if (tile::lane_index() == 0) {
      if (item.visits) load_queries(item);
      block_.items.send(counts_.items++, item);
    }
    const int key_head = item.head / problem().group();
    for_each_visit(candidates, inspect, [&](const Visit& visit) { load_keys(item, key_head, visit); });
  }

  SDPA_DEVICE void load_queries(const ForwardItem& item) {
    const TensorMap& map = args_.inputs.query;
    const int stage = block_.query_ring.wait_empty(counts_.queries++);
    const uint32_t bytes = Block::QueryTile::load_bytes(args_.plan.rows_per_head * args_.plan.heads_per_item);
    const auto origin = map.origin(item.batch, item.sequence.query_start, item.sequence.queries);
    block_.queries[stage].load(map, {origin, item.head, item.query_tile * Block::kQueryTile},
                               block_.query_ring.expect(stage, bytes));
  }

  // In the order that the consumers need them.
  SDPA_DEVICE void load_keys(const ForwardItem& item, int key_head, const Visit& visit) {
    const Inputs& inputs = args_.inputs;
    const int first_key = visit.tile * Block::kKeyTile;
    const auto origin = [&](const TensorMap& map) {
      return map.origin(item.batch, item.sequence.key_start, item.sequence.keys);
    };

    const int stage = block_.key_ring.wait_empty(counts_.keys);
    block_.visits[stage] = visit;
    block_.keys[stage].load(inputs.key, {origin(inputs.key), key_head, first_key},
                            block_.key_ring.expect(stage, Block::KeyTile::load_bytes()));

    if constexpr (Block::kStagesBias) {
      if (visit.flags & Visit::kBiased) {
        const bool one_row = problem().bias.query_stride == 0;
        const int bias_stage = block_.bias_ring.wait_empty(counts_.biases++);
        block_.biases[bias_stage].load(
            inputs.bias, {origin(inputs.bias), item.head, one_row ? 0 : item.query_tile * Block::kQueryTile, first_key},
            block_.bias_ring.expect(bias_stage, Block::BiasTile::load_bytes(one_row ? 1 : Block::kQueryTile)));
      }
    }

    block_.value_ring.wait_empty(counts_.keys++);
    block_.values[stage].load(inputs.value, {origin(inputs.value), key_head, first_key, item.slice * Block::kValueDim},
                              block_.value_ring.expect(stage, Block::ValueTile::load_bytes()));
  }

  const ForwardArgs& args_;
  Block& block_;
  ForwardCounts counts_;  // Kept by lane 0.
};

}  // namespace sdpa_memeff::hopper
