// The backward kernel's producer warp: it picks the items, skips query tiles that see none of their keys, and loads
// the others.
#pragma once

#include "cuda/hopper/backward_block.cuh"
#include "cuda/passes/row_stats.cuh"

namespace sdpa_memeff::hopper {

template <class Block>
class BackwardProducer {
 public:
  SDPA_DEVICE BackwardProducer(const BackwardArgs& args, Block& block)
      : args_(args),
        block_(block),
        queue_(args.plan.schedule, args.inputs),
        has_large_lse_(passes::any_large(args.stats)) {}

  SDPA_DEVICE void run() {
    for (Schedule::Place place; queue_.take(place);) {
      for (int n = 0;; ++n) {
        BackwardItem found = find_backward_item<Block>(args_, place, n);
        found.visits = count_visits<Block>(args_, found);
        block_.items.send(counts_.items, found);
        __syncwarp();
        // Reading it back as needed spares registers, of which this warp has few.
        const BackwardItem& item = block_.items.messages[block_.items.stage(counts_.items++)];
        produce(item);
        if (uniform(item.ends_place)) break;
      }
    }
    block_.items.send(counts_.items, {{.visits = -1}});
  }

 private:
  SDPA_DEVICE Problem problem() const { return problem_of<Block>(args_); }

  SDPA_DEVICE void produce(const BackwardItem& item) {
    int left = item.visits;
    if (left == 0) return request_after(item);
    const auto inspect = [&](int head, int tile) {
      const int flags = content_flags<Block>(args_, item.batch, head, tile, item.key_tile);
      return flags ? flags | item.query_tiles.edge_flag(tile, Block::kQueryTile) |
                         (has_large_lse_ ? Visit::kLargeLse : 0) | block_sum_flags(item, head, tile)
                   : 0;
    };
    for_each_visit(args_, item, inspect, [&](int head, int tile, int flags) {
      if (left == 1) request_after(item);
      Visit visit{flags, tile, head};
      find_mask_tile<Block::kMaskWords>(visit, args_.inputs.summaries.mask, item.batch, head, tile, item.key_tile);
      load_queries(item, visit);
      if constexpr (Block::kChunked) {
        load_chunks(item, visit);
      } else {
        load_grads(item, head, tile);
        // After the first queries, since the keys' buffer is the last that the previous item gives up.
        if (left == item.visits) load_keys(item);
      }
      ++counts_.queries;
      --left;
    });
  }

  SDPA_DEVICE void request_after(const BackwardItem& item) {
    if (item.ends_place) queue_.request();
  }

  SDPA_DEVICE int block_sum_flags(const BackwardItem& item, int head, int tile) const {
    if (!Block::kBulkDq || args_.plan.dq != plan::DqMode::block_sum) return 0;
    const Range key_tiles = Block::key_tiles(args_, item, tile);
    int flags = 0;
#pragma unroll 1
    for (int other = key_tiles.begin; other < key_tiles.end; ++other) {
      if (other == item.key_tile || !content_flags<Block>(args_, item.batch, head, tile, other)) continue;
      flags |= other < item.key_tile ? Visit::kResumed : Visit::kContinued;
    }
    return flags;
  }

  SDPA_DEVICE void load_keys(const BackwardItem& item) {
    const int stage = block_.key_ring.wait_empty(counts_.keys++);
    if (!ptx::elect_one()) return;
    auto& done = block_.key_ring.expect(
        stage, Block::KeyTile::load_bytes(args_.inputs.key) + Block::ValueTile::load_bytes(args_.inputs.value));
    const auto load = [&](auto& tile, const TensorMap& map) {
      tile.load(map, {item.key_origin(map), item.key_head, item.key_tile * Block::kKeyTile}, done);
    };
    load(block_.keys[stage], args_.inputs.key);
    load(block_.values[stage], args_.inputs.value);
  }

  SDPA_DEVICE void load_queries(const BackwardItem& item, const Visit& visit) {
    constexpr uint32_t kStatBytes = Block::kQueryTile * sizeof(float);
    const Inputs& inputs = args_.inputs;
    const int first_query = visit.tile * Block::kQueryTile;
    const bool biased = Block::stages_bias(args_) && (visit.flags & Visit::kBiased);
    const bool one_row = problem().bias.query_stride == 0;
    const bool has_lse_low = !Block::kPlain && has_large_lse_;
    const uint32_t bytes = (Block::kChunked ? 0 : Block::QueryTile::load_bytes(inputs.query)) +
                           (has_lse_low ? 3 : 2) * kStatBytes +
                           (biased ? Block::BiasTile::load_bytes(inputs.bias, 0, one_row ? 1 : Block::kQueryTile) : 0);

    const int stage = block_.query_ring.wait_empty(counts_.queries);
    if (!ptx::elect_one()) return;
    block_.visits[stage] = visit;
    auto& done = block_.query_ring.expect(stage, bytes);
    if constexpr (!Block::kChunked) {
      block_.queries[stage].load(inputs.query, {item.query_origin(inputs.query), visit.head, first_query}, done);
    }

    const auto load_stat = [&](float* to, const StatView& from) {
      const float* row = from.row(item.batch, visit.head, item.sequence.query_start);
      ptx::bulk_load(ptx::shared_address(to), row + first_query, kStatBytes, done);
    };
    load_stat(block_.stats[stage].logsumexp, args_.stats.logsumexp);
    load_stat(block_.stats[stage].delta, args_.stats.delta);
    if (has_lse_low) load_stat(block_.stats[stage].lse_low, args_.stats.lse_low);
    if constexpr (Block::kStagesBias) {
      const int first_key = item.key_tile * Block::kKeyTile;
      if (biased)
        block_.biases[stage].load(
            inputs.bias, {inputs.bias.origin(item.batch), visit.head, one_row ? 0 : first_query, first_key}, done);
    }
  }

  SDPA_DEVICE void load_grads(const BackwardItem& item, int head, int tile) {
    const int stage = block_.grad_ring.wait_empty(counts_.queries);
    if (!ptx::elect_one()) return;
    block_.grads[stage].load(args_.grad_out, {item.query_origin(args_.grad_out), head, tile * Block::kQueryTile},
                             block_.grad_ring.expect(stage, Block::GradTile::load_bytes(args_.grad_out)));
  }

  // A tile's rows of one tensor.
  struct Source {
    const TensorMap& map;
    typename Block::Chunk::Corner corner;

    SDPA_DEVICE uint32_t bytes() const { return Block::Chunk::load_bytes(map, corner.column); }
  };

  // In the order of the five products.
  SDPA_DEVICE void load_chunks(const BackwardItem& item, const Visit& visit) {
    const auto of_keys = [&](const TensorMap& map) {
      return Source{map, {item.key_origin(map), item.key_head, item.key_tile * Block::kKeyTile}};
    };
    const auto of_queries = [&](const TensorMap& map) {
      return Source{map, {item.query_origin(map), visit.head, visit.tile * Block::kQueryTile}};
    };
    const auto load_slice = [&](Source source, int channels) {
      Source upper = source;
      source.corner.column = Block::slice_start(item);
      upper.corner.column = Block::slice_start(item) + Block::kChannelHalf;
      load_pairs(source, upper, smaller(channels - Block::slice_start(item), Block::kChannelHalf));
    };
    const Inputs& inputs = args_.inputs;
    load_pairs(of_keys(inputs.key), of_queries(inputs.query), problem().head_dim);
    load_pairs(of_keys(inputs.value), of_queries(args_.grad_out), problem().value_dim);
    load_slice(of_queries(args_.grad_out), problem().value_dim);
    load_slice(of_queries(inputs.query), problem().head_dim);
    load_slice(of_keys(inputs.key), problem().head_dim);
  }

  SDPA_DEVICE void load_pairs(Source first, Source second, int channels) {
#pragma unroll 1
    for (; channels > 0; channels -= kBoxColumns) {
      const int stage = block_.chunk_ring.wait_empty(counts_.chunks++);
      if (ptx::elect_one()) {
        auto& done = block_.chunk_ring.expect(stage, first.bytes() + second.bytes());
        block_.chunks[stage][0].load(first.map, first.corner, done);
        block_.chunks[stage][1].load(second.map, second.corner, done);
      }
      first.corner.column += kBoxColumns;
      second.corner.column += kBoxColumns;
    }
  }

  const BackwardArgs& args_;
  Block& block_;
  ItemQueue queue_;
  const bool has_large_lse_;
  BackwardCounts counts_;
};

}  // namespace sdpa_memeff::hopper
