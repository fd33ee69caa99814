// The backward kernel's producer warp: it picks the items, skips query tiles that see none of their keys, and loads
// the others.
#pragma once

#include "cuda/hopper/backward_block.cuh"

namespace sdpa_memeff::hopper {

template <class Block>
class BackwardProducer {
 public:
  SDPA_DEVICE BackwardProducer(const BackwardArgs& args, Block& block)
      : args_(args), block_(block), has_residuals_(args.stats.any_large && *args.stats.any_large) {}

  SDPA_DEVICE void run() {
    for_each_item(args_.plan.schedule, args_.inputs.next_item, [&](plan::Schedule::Place place) { produce(place); });
    if (tile::lane_index() == 0) block_.items.send(counts_.items, {.visits = -1});
  }

 private:
  SDPA_DEVICE const Problem& problem() const { return args_.params.problem; }

  SDPA_DEVICE BackwardItem find_item(plan::Schedule::Place place) const {
    const plan::HopperBackward& plan = args_.plan;
    const uint32_t stream = place.stream, owner = stream / plan.splits();
    const int batch = plan.order.batch_of(owner);
    return {.batch = batch,
            .key_head = plan.order.head_of(owner),
            .key_tile = place.rank,  // Under a causal mask, the first is the longest.
            .split = static_cast<int>(stream % plan.splits()),
            .sequence = problem().sequence(batch)};
  }

  // One more than the nearest earlier key tile that visits this query tile; 0 if there is none.
  SDPA_DEVICE int find_turn(const BackwardItem& item, int head, int query_tile) const {
    const int first_query = query_tile * Block::kQueryTile;
    const int first = item.sequence.keys_seen_by(first_query).begin / Block::kKeyTile;
    for (int key_tile = item.key_tile - 1; key_tile >= first; --key_tile) {
      if (content_flags(args_.inputs, problem(), item.batch, head, query_tile, key_tile)) return key_tile + 1;
    }
    return 0;
  }

  SDPA_DEVICE void produce(plan::Schedule::Place place) {
    BackwardItem item = find_item(place);
    const plan::HopperBackward& plan = args_.plan;
    const int first_key = item.key_tile * Block::kKeyTile, key_end = first_key + Block::kKeyTile;
    const Range keys{first_key, smaller(key_end, item.sequence.keys)};
    const Range tiles = tiles_of(item.sequence.queries_seeing_any(keys), Block::kQueryTile);
    Range inside = item.sequence.queries_seeing_all(keys);
    if (keys.end < key_end) {
      inside = {0, 0};
    } else if (inside.end == item.sequence.queries && !problem().packing) {
      inside.end = INT32_MAX;  // Rows past the end hide themselves, by their infinite logsumexp.
    }

    // Backwards, because under a causal mask all key tiles share the last query tile: an ordered dQ can start at once.
    const int last_tile = tiles.end - 1 - item.split % plan.query_splits;
    const uint32_t per_head = keys.end > keys.begin ? ceil_div(last_tile + 1 - tiles.begin, plan.query_splits) : 0;
    const int heads = problem().group() / plan.head_splits;
    const int first_head = item.key_head * problem().group() + item.split / plan.query_splits * heads;
    const auto inspect = [&](uint32_t n) {
      const int head = first_head + n / per_head, tile = last_tile - n % per_head * plan.query_splits;
      const int flags = content_flags(args_.inputs, problem(), item.batch, head, tile, item.key_tile);
      const bool edge = tile * Block::kQueryTile < inside.begin || (tile + 1) * Block::kQueryTile > inside.end;
      return Visit{.flags = flags && edge ? flags | Visit::kEdge : flags,
                   .tile = tile,
                   .head = head,
                   .turn = flags && plan.ordered_dq ? find_turn(item, head, tile) : 0};
    };

    item.visits = count_visits(args_.inputs, heads * per_head, inspect);
    if (tile::lane_index() == 0) block_.items.send(counts_.items++, item);
    // The first queries go before the keys, whose buffer is the last that the previous item gives up.
    bool keys_loaded = false;
    for_each_visit(heads * per_head, inspect, [&](const Visit& visit) {
      load_queries(item, visit);
      if (!keys_loaded) load_keys(item);
      keys_loaded = true;
    });
  }

  SDPA_DEVICE void load_keys(const BackwardItem& item) {
    const int stage = block_.key_ring.wait_empty(counts_.keys++);
    auto& done = block_.key_ring.expect(stage, Block::KeyTile::load_bytes() + Block::ValueTile::load_bytes());
    const auto load = [&](auto& tile, const TensorMap& map) {
      const auto origin = map.origin(item.batch, item.sequence.key_start, item.sequence.keys);
      tile.load(map, {origin, item.key_head, item.key_tile * Block::kKeyTile}, done);
    };
    load(block_.keys[stage], args_.inputs.key);
    load(block_.values[stage], args_.inputs.value);
  }

  SDPA_DEVICE void load_queries(const BackwardItem& item, const Visit& visit) {
    constexpr uint32_t kStatBytes = Block::kQueryTile * sizeof(float);
    const Inputs& inputs = args_.inputs;
    const int first_query = visit.tile * Block::kQueryTile;
    const auto origin = [&](const TensorMap& map) {
      return map.origin(item.batch, item.sequence.query_start, item.sequence.queries);
    };
    const bool biased = Block::kStagesBias && (visit.flags & Visit::kBiased);
    const bool one_row = problem().bias.query_stride == 0;
    const uint32_t bytes = Block::QueryTile::load_bytes() + (has_residuals_ ? 3 : 2) * kStatBytes +
                           (biased ? Block::BiasTile::load_bytes(one_row ? 1 : Block::kQueryTile) : 0);

    const int stage = block_.query_ring.wait_empty(counts_.queries);
    block_.visits[stage] = visit;
    if (has_residuals_) block_.visits[stage].flags |= Visit::kResiduals;
    auto& done = block_.query_ring.expect(stage, bytes);
    block_.queries[stage].load(inputs.query, {origin(inputs.query), visit.head, first_query}, done);

    const auto load_stat = [&](float* to, const StatView& from) {
      const float* row = from.row(item.batch * problem().heads + visit.head);
      ptx::bulk_load(ptx::shared_address(to), row + first_query, kStatBytes, done);
    };
    load_stat(block_.stats[stage].logsumexp, args_.stats.logsumexp);
    load_stat(block_.stats[stage].delta, args_.stats.delta);
    if (has_residuals_) load_stat(block_.stats[stage].residual, args_.stats.residual);
    if constexpr (Block::kStagesBias) {
      if (biased) {
        block_.biases[stage].load(
            inputs.bias, {origin(inputs.bias), visit.head, one_row ? 0 : first_query, item.key_tile * Block::kKeyTile},
            done);
      }
    }

    const int grad_stage = block_.grad_ring.wait_empty(counts_.queries++);
    block_.grads[grad_stage].load(args_.grad_out, {origin(args_.grad_out), visit.head, first_query},
                                  block_.grad_ring.expect(grad_stage, Block::GradTile::load_bytes()));
  }

  const BackwardArgs& args_;
  Block& block_;
  const bool has_residuals_;
  BackwardCounts counts_;  // Kept by lane 0.
};

}  // namespace sdpa_memeff::hopper
