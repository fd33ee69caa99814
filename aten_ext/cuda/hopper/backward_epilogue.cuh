// How the gradients leave a consumer's registers.
#pragma once

#include "cuda/hopper/backward_dq_writer.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/tile/store.cuh"

namespace sdpa_memeff::hopper {

// Writes a warp's strip of dK or dV, or this split's part of it. It starts at this key and channel of the item's.
template <class Block, int kChannels>
SDPA_DEVICE void store_key_rows(const BackwardArgs& args, const BackwardItem& item, int first_key, int first_channel,
                                tile::Accumulator<kChannels>& grads, float scale, int channels, const RowView& whole,
                                float* partial) {
  if (!whole) return;
  const int key = item.key_tile * Block::kKeyTile + first_key + tile::lane_row(),
            column = Block::slice_start(item) + first_channel;
  grads.scale(scale);
  if (partial) {
    const auto row = [&](int key) {
      const int64_t part = args.partial.part(problem_of<Block>(args), item.batch, item.key_head, key, item.split);
      return key < item.sequence.keys ? partial + part * channels + column : nullptr;
    };
    tile::store_rows<DType::f32>(grads, {row(key), row(key + 8)}, channels - column);
  } else {
    const auto row = [&](int key) {
      auto* start = whole.row<tile::Element<Block::kType>>(item.batch, item.key_head, item.sequence.key_start + key);
      return key < item.sequence.keys ? start + column : nullptr;
    };
    tile::store_rows<Block::kType>(grads, {row(key), row(key + 8)}, channels - column);
  }
}

template <class Block, int kChannels>
SDPA_DEVICE void store_grad_keys(const BackwardArgs& args, const BackwardItem& item, int first_key, int first_channel,
                                 tile::Accumulator<kChannels>& grads) {
  const Problem& problem = args.params.problem;
  store_key_rows<Block>(args, item, first_key, first_channel, grads, problem.score.scale, problem.head_dim,
                        args.params.grad_key, args.partial.key);
}

template <class Block, int kChannels>
SDPA_DEVICE void store_grad_values(const BackwardArgs& args, const BackwardItem& item, int first_key, int first_channel,
                                   tile::Accumulator<kChannels>& grads) {
  const Problem& problem = args.params.problem;  // Not narrowed: a dropout too small to drop anything can be foreign.
  store_key_rows<Block>(args, item, first_key, first_channel, grads, problem.dropout.checked_keep_scale(),
                        problem.value_dim, args.params.grad_value, args.partial.value);
}

// Adds a warp's accumulator to the first `groups` groups of a strip. See passes::GradAccum.
template <int kColumns>
SDPA_DEVICE void reduce_strip(float* strip, int groups, const tile::Accumulator<kColumns>& from) {
#pragma unroll
  for (int group = 0; group < kColumns / 8; ++group) {
    const int i = 4 * group;
    if (group < groups)
      ptx::reduce_add(strip + group * passes::GradAccum::kGroupFloats + 4 * tile::lane_index(), from[i], from[i + 1],
                      from[i + 2], from[i + 3]);
  }
}

// These two take a thread's first element of a strip.
template <int kColumns>
SDPA_DEVICE void store_strip(float4* to, const tile::Accumulator<kColumns>& strip) {
#pragma unroll
  for (int i = 0; i < strip.kCount; i += 4) to[8 * i] = make_float4(strip[i], strip[i + 1], strip[i + 2], strip[i + 3]);
}

template <int kColumns>
SDPA_DEVICE void add_strip(tile::Accumulator<kColumns>& strip, const float4* from) {
#pragma unroll
  for (int i = 0; i < strip.kCount; i += 4) {
    const float4 sum = from[8 * i];
    strip[i] += sum.x;
    strip[i + 1] += sum.y;
    strip[i + 2] += sum.z;
    strip[i + 3] += sum.w;
  }
}

// A thread's part of the sum for dQ that a block keeps to itself. No other thread touches it, so it needs no barriers.
template <class Block>
SDPA_DEVICE float4* block_sum(const BackwardArgs& args, const BackwardItem& item, const Visit& visit, int warp) {
  const int head = blockIdx.x * args.plan.heads_per_item + visit.head - item.first_head;
  const int tile = head * ceil_div<uint32_t>(args.params.problem.queries, Block::kQueryTile) + visit.tile;
  return reinterpret_cast<float4*>(args.block_sums) +
         (tile * Block::Threads::kConsumerWarps + warp) * (Block::kDqChannels / 8 * 32) + tile::lane_index();
}

// At the start of a visit, for write_grad_query() at its end.
template <class Block>
SDPA_DEVICE void resume_grad_query(const BackwardArgs& args, Block& block, const BackwardItem& item, const Visit& visit,
                                   int flags, int warp) {
  if constexpr (Block::kBulkDq) {
    if (args.plan.dq != plan::DqMode::block_sum || !has_any(flags, Visit::kResumed)) return;
    const float4* sum = block_sum<Block>(args, item, visit, warp);
#pragma unroll
    for (int group = 0; group < Block::kDqChannels / 8; ++group) {
      ptx::copy_async(ptx::shared_address(&block.dq_strips[warp][group][tile::lane_index()]), sum + 32 * group, true);
    }
  }
}

// Scales a warp's finished strip of dQ, and writes it.
template <class Block>
SDPA_DEVICE void store_grad_query(const BackwardArgs& args, const BackwardItem& item, const Visit& visit, int warp,
                                  tile::Accumulator<Block::kDqChannels>& strip) {
  const int first_channel = Block::slice_start(item) + Block::dq_channel(warp / 4);
  const auto row = [&](int query) {
    return query < item.sequence.queries ? args.params.grad_query.row<tile::Element<Block::kType>>(
                                               item.batch, visit.head, item.sequence.query_start + query) +
                                               first_channel
                                         : nullptr;
  };
  uint32_t thread = threadIdx.x;
  ptx::pin(thread);  // Or its row is worked out before the main loop, and spilled.
  const int query = visit.tile * Block::kQueryTile + Block::dq_row(warp / 4) + thread / 32 % 4 * 16 + thread % 32 / 4;
  strip.scale(args.params.problem.score.scale);
  tile::store_rows<Block::kType>(strip, {row(query), row(query + 8)}, args.params.problem.head_dim - first_channel);
}

// Waits until the dQ tile of the block's `count`-th visit may be handed over. Takes the visit's flags, and returns
// those for write_grad_query().
template <class Block>
SDPA_DEVICE int wait_for_dq_writer(const BackwardArgs& args, Block& block, int flags, uint32_t count) {
  if (!Block::has_dq_writers(args)) return flags;
  ptx::mbarrier_wait(block.dq_allowed[count % 2], count / 2 & 1);
  return Block::fuses_dq(args) ? block.dq_flags[count % 2] : Visit::kContinued;
}

// Hands over a warp's strip of that tile.
template <class Block>
SDPA_DEVICE void write_grad_query(const BackwardArgs& args, Block& block, const BackwardItem& item, const Visit& visit,
                                  int flags, int warp, uint32_t count, tile::Accumulator<Block::kDqChannels>& strip) {
  const bool has_writer = Block::has_dq_writers(args);
  if constexpr (Block::kBulkDq) {
    float4* staged = block.dq_strips[warp][0] + tile::lane_index();
    if (has_writer && has_any(flags, Visit::kContinued)) {  // The writer adds it to the shared sum.
      store_strip(staged, strip);
      warp_arrive(block.dq_written[count % 2]);
      return;
    }
    if (has_any(flags, Visit::kResumed)) {  // The sum so far, from the writer or from resume_grad_query().
      ptx::wait_for_copies();
      add_strip(strip, staged);
    }
    if (has_writer) finish_reading(block.dq_written[count % 2]);
    if (has_any(flags, Visit::kContinued)) return store_strip(block_sum<Block>(args, item, visit, warp), strip);
  } else if (plan::is_shared(args.plan.dq)) {
    const auto [sum, groups] = GradQueryStrip::of<Block>(args, item, visit.head, visit.tile, warp);
    reduce_strip(sum, groups, strip);
    if (has_writer) warp_arrive(block.dq_written[count % 2]);
    return;
  }
  if (args.plan.dq != plan::DqMode::none) store_grad_query<Block>(args, item, visit, warp, strip);
}

// Where a warp's strip of scores lies. Its rows are keys.
struct StripPlace {
  int batch;
  int head;
  int first_key;
  int first_query;
};

// For a bias or its gradient that is not staged: calls use<its dtype>(i, address, whether that exists) for each
// element.
template <class Block, int kQueries, class Use>
SDPA_DEVICE void for_each_score(const ScoreView& view, const Sequence& sequence, const StripPlace& place, Use use) {
  const auto walk = [&]<DType kBiasType>() {
    const int lane = tile::fresh_lane_index();
    const int key = place.first_key + lane / 4, query = place.first_query + lane % 4 * 2;
    const int queries = sequence.queries - query;
    const int columns[2] = {key < sequence.keys ? queries : 0, key + 8 < sequence.keys ? queries : 0};
    auto* row =
        static_cast<tile::Element<kBiasType>*>(view.data) + view.offset(place.batch, place.head, query, 0) + key;
#pragma unroll
    for (int i = 0; i < kQueries / 2; ++i) {
      if (tile::half_of(i) == 1) continue;
      use.template operator()<kBiasType>(i, row, tile::column_of(i) < columns[0]);
      use.template operator()<kBiasType>(i + 2, row + 8, tile::column_of(i) < columns[1]);
      row += (i % 2 ? 7 : 1) * view.query_stride;
    }
  };
  if (Block::kType == DType::f32 || Block::kStagesBias || view.dtype == DType::f32) {
    walk.template operator()<DType::f32>();
  } else {
    walk.template operator()<Block::kType>();
  }
}

// The bias gradient is dS. That of a staged bias is left to write_bias_tiles().
template <class Block, int kQueries>
SDPA_DEVICE void write_grad_bias(const BackwardArgs& args, const Sequence& sequence, const StripPlace& place,
                                 const tile::Accumulator<kQueries>& grads) {
  if (Block::stages_bias(args)) return;
  if (args.plan.bias_grad == plan::BiasGradMode::reduced) {
    const passes::GradAccum& sum = args.grad_bias_sum;
    const int matrix = passes::BiasMatrices(args.params).index(place.batch, place.head);
    const int first_group = place.first_query / 8;
    reduce_strip(sum.at(matrix, place.first_key / 16, first_group),
                 place.first_key < sequence.keys ? sum.groups - first_group : 0, grads);
  } else if (args.plan.bias_grad == plan::BiasGradMode::stored) {
    for_each_score<Block, kQueries>(args.params.grad_bias, sequence, place,
                                    [&]<DType kBiasType>(int i, tile::Element<kBiasType>* at, bool exists) {
                                      if (exists) tile::store_element<kBiasType>(at, grads[i]);
                                    });
  }
  __syncwarp();
}

}  // namespace sdpa_memeff::hopper
