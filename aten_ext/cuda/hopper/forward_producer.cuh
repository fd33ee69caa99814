// The forward kernel's producer warp: it picks the items, skips hidden key tiles, and loads the others.
#pragma once

#include "cuda/hopper/forward_block.cuh"
#include "cuda/hopper/forward_pages.cuh"
#include "cuda/passes/row_stats.cuh"

namespace sdpa_memeff::hopper {

template <class Block>
class ForwardProducer {
 public:
  SDPA_DEVICE ForwardProducer(const ForwardArgs& args, Block& block)
      : args_(args), block_(block), queue_(args.plan.schedule, args.inputs) {}

  SDPA_DEVICE void run() {
    if (!refines_lse() || passes::any_large(args_.refined)) {
      for (Schedule::Place place; queue_.take(place);) produce(find_forward_item(args_, place));
    }
    block_.items.send(counts_.items, {{.visits = -1}});
  }

 private:
  SDPA_DEVICE Problem problem() const { return problem_of<Block>(args_); }
  SDPA_DEVICE bool refines_lse() const { return !Block::kPlain && args_.plan.epilogue == plan::Epilogue::lse_low; }

  SDPA_DEVICE bool has_large_logsumexp(const ForwardItem& item) const {
    const float* logsumexp = args_.refined.logsumexp.row(item.batch, item.head, item.sequence.query_start);
    const Range queries = item.queries(Block::kQueryTile);
    bool large = false;
#pragma unroll 1
    for (int query = queries.begin + tile::lane_index(); query < queries.end; query += 32) {
      large |= is_large(logsumexp[query]);
    }
    return __any_sync(tile::kAllLanes, large);
  }

  SDPA_DEVICE void produce(ForwardItem item) {
    if (refines_lse() && !has_large_logsumexp(item)) return queue_.request();
    const Candidates tiles = key_tiles<Block>(args_, item);
    const auto inspect = [&](int n) {
      return content_flags<Block>(args_, item.batch, item.head, item.query_tile, tiles.tile(n));
    };
    item.visits = count_visits(summaries_of<Block>(args_), tiles.count, inspect);
    block_.items.send(counts_.items++, item);
    if (item.visits == 0) return queue_.request();

    // Loads go in the order of use, which may be each tile's keys before the previous tile's values.
    if constexpr (!Block::kChunked) load_queries(item);
    int left = item.visits, previous = -1;
    for_each_visit(tiles.count, inspect, [&](int n, int flags) {
      if (--left == 0) queue_.request();
      const int tile = tiles.tile(n);
      Visit visit{.flags = flags | tiles.edge_flag(tile, Block::kKeyTile), .tile = tile};
      find_mask_tile<Block::kMaskWords>(visit, args_.inputs.summaries.mask, item.batch, item.head, item.query_tile,
                                        tile);
      if constexpr (Block::kChunked) {
        load_chunks(item, visit);
      } else {
        load_keys(item, visit, args_.inputs.key);
        if constexpr (Block::kValuesLag) {
          if (previous >= 0) load_values(item, previous);
        }
        if (flags & Visit::kBiased) load_bias(item, tile);
        if constexpr (!Block::kValuesLag && !Block::kLatent) load_values(item, tile);
        previous = tile;
      }
    });
    if constexpr (Block::kValuesLag) load_values(item, previous);
  }

  SDPA_DEVICE void load_chunks(const ForwardItem& item, const Visit& visit) {
#pragma unroll 1
    for (int channel = 0; channel < problem().head_dim; channel += Block::kHeadDim) {
      load_queries(item, channel);
      load_keys(item, visit, args_.inputs.key, channel);
    }
    if (visit.flags & Visit::kBiased) load_bias(item, visit.tile);
    const int first = item.slice * Block::kValueDim, end = smaller(first + Block::kValueDim, problem().value_dim);
#pragma unroll 1
    for (int channel = first; channel < end; channel += Block::kHeadDim)
      load_keys(item, visit, args_.inputs.value, channel);
  }

  SDPA_DEVICE void load_queries(const ForwardItem& item, int channel = 0) {
    const TensorMap& map = args_.inputs.query;
    const int stage = block_.query_ring.wait_empty(counts_.queries++);
    const uint32_t bytes =
        Block::QueryTile::load_bytes(map, channel, args_.plan.rows_per_head * args_.plan.heads_per_item);
    if (!ptx::elect_one()) return;
    block_.queries[stage].load(map, {item.query_origin(map), item.head, item.query_tile * Block::kQueryTile, channel},
                               block_.query_ring.expect(stage, bytes));
  }

  SDPA_DEVICE void load_keys(const ForwardItem& item, const Visit& visit, const TensorMap& map, int channel = 0) {
    if (problem().pages) {
      const PagedTile<typename Block::KeyTile, Block::kKeyTile> paged(args_, item, visit.tile);
      const int stage = block_.key_ring.wait_empty(counts_.keys++);
      if (ptx::elect_one()) block_.visits[stage] = visit;
      return paged.load(block_.keys[stage], block_.key_ring.full[stage], map, problem().key, 0, problem().head_dim);
    }
    const int stage = block_.key_ring.wait_empty(counts_.keys++);
    if (!ptx::elect_one()) return;
    block_.visits[stage] = visit;
    block_.keys[stage].load(map, {item.key_origin(map), item.key_head, visit.tile * Block::kKeyTile, channel},
                            block_.key_ring.expect(stage, Block::KeyTile::load_bytes(map, channel)));
  }

  SDPA_DEVICE void load_values(const ForwardItem& item, int tile) {
    const TensorMap& map = args_.inputs.value;
    const int channel = item.slice * Block::kValueDim;
    if (problem().pages) {
      const PagedTile<typename Block::ValueTile, Block::kKeyTile> paged(args_, item, tile);
      const int stage = block_.value_ring.wait_empty(counts_.values++);
      return paged.load(block_.values[stage], block_.value_ring.full[stage], map, problem().value, channel,
                        problem().value_dim);
    }
    const int stage = block_.value_ring.wait_empty(counts_.values++);
    if (!ptx::elect_one()) return;
    block_.values[stage].load(map, {item.key_origin(map), item.key_head, tile * Block::kKeyTile, channel},
                              block_.value_ring.expect(stage, Block::ValueTile::load_bytes(map, channel)));
  }

  SDPA_DEVICE void load_bias(const ForwardItem& item, int tile) {
    if constexpr (Block::kStagesBias) {
      const TensorMap& map = args_.inputs.bias;
      const bool one_row = problem().bias.query_stride == 0;
      const int parts = problem().bias.dtype == Block::kType ? 1 : 2;
#pragma unroll 1
      for (int part = tile * parts; part < (tile + 1) * parts; ++part) {
        const int stage = block_.bias_ring.wait_empty(counts_.biases++);
        if (!ptx::elect_one()) continue;
        block_.biases[stage].load(
            map,
            {map.origin(item.batch), item.head, one_row ? 0 : item.query_tile * Block::kQueryTile,
             part * Block::BiasTile::kWidth},
            block_.bias_ring.expect(stage, Block::BiasTile::load_bytes(map, 0, one_row ? 1 : Block::kQueryTile)));
      }
    }
  }

  const ForwardArgs& args_;
  Block& block_;
  ItemQueue queue_;
  ForwardCounts counts_;
};

}  // namespace sdpa_memeff::hopper
