// How dQ and the bias gradient, which several items may contribute to, leave a consumer's registers.
#pragma once

#include "cuda/hopper/backward_writers.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/tile/store.cuh"

namespace sdpa_memeff::hopper {

// Adds a warp's accumulator to the first `groups` groups of a strip. See prepare::Strips.
template <int kColumns>
SDPA_DEVICE void reduce_strip(float* strip, int groups, const tile::Accumulator<kColumns>& from) {
#pragma unroll
  for (int group = 0; group < kColumns / 8; ++group) {
    const int i = 4 * group;
    if (group < groups)
      ptx::reduce_add(strip + group * prepare::Strips::kGroupFloats + 4 * tile::lane_index(), from[i], from[i + 1],
                      from[i + 2], from[i + 3]);
  }
}

// A thread's part of the sum for dQ that a block keeps to itself. No other thread touches it, so it needs no barriers.
template <class Block>
class OwnGradQuery {
 public:
  SDPA_DEVICE OwnGradQuery(const BackwardArgs& args, Block& block, const BackwardItem& item, const Visit& visit,
                           int warp)
      : staged_(block.dq_strips[warp][0] + tile::lane_index()) {
    const int head = blockIdx.x * args.plan.heads_per_item + visit.head - item.first_head;
    const int tile = head * ceil_div<uint32_t>(args.params.problem.queries, Block::kQueryTile) + visit.tile;
    sum_ = static_cast<float4*>(args.own_grad_query) + (tile * Block::Threads::kConsumerWarps + warp) * kGroups * 32 +
           tile::lane_index();
  }

  SDPA_DEVICE void fetch() const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      ptx::copy_async(ptx::shared_address(staged_ + 32 * group), sum_ + 32 * group, true);
    }
  }

  SDPA_DEVICE void add_to(tile::Accumulator<Block::kDqChannels>& strip) const {
    ptx::wait_for_copies();
#pragma unroll
    for (int group = 0, i = 0; group < kGroups; ++group, i += 4) {
      const float4 sum = staged_[32 * group];
      strip[i] += sum.x, strip[i + 1] += sum.y, strip[i + 2] += sum.z, strip[i + 3] += sum.w;
    }
  }

  SDPA_DEVICE void store(const tile::Accumulator<Block::kDqChannels>& strip) const {
#pragma unroll
    for (int group = 0, i = 0; group < kGroups; ++group, i += 4) {
      sum_[32 * group] = make_float4(strip[i], strip[i + 1], strip[i + 2], strip[i + 3]);
    }
  }

 private:
  static constexpr int kGroups = Block::kDqChannels / 8;

  float4* staged_;
  float4* sum_;
};

// At the start of a visit, for write_grad_query() at its end.
template <class Block>
SDPA_DEVICE void resume_grad_query(const BackwardArgs& args, Block& block, const BackwardItem& item, const Visit& visit,
                                   int flags, int warp) {
  if constexpr (Block::kBulkDq) {
    if (args.own_grad_query && has_any(flags, Visit::kResumed))
      OwnGradQuery<Block>(args, block, item, visit, warp).fetch();
  }
}

// Hands over a warp's strip of the dQ tile of the block's `count`-th visit. `flags` are the visit's, from a
// register, since shared memory is slow to answer while a product runs.
template <class Block>
SDPA_DEVICE void write_grad_query(const BackwardArgs& args, Block& block, const BackwardItem& item, const Visit& visit,
                                  int flags, int warp, uint32_t count, tile::Accumulator<Block::kDqChannels>& strip) {
  if (args.grad_query_sum) {
    const bool has_writer = Block::has_dq_writers(args);
    if (has_writer) ptx::mbarrier_wait(block.dq_allowed[count % 2], count / 2 & 1);
    if constexpr (Block::kBulkDq) {
#pragma unroll
      for (int i = 0; i < strip.kCount; i += 4) {
        block.dq_strips[warp][i / 4][tile::lane_index()] =
            make_float4(strip[i], strip[i + 1], strip[i + 2], strip[i + 3]);
      }
    } else {
      const auto [sum, groups] = GradQueryStrip::of<Block>(args, item, visit.head, visit.tile, warp);
      reduce_strip(sum, groups, strip);
    }
    if (has_writer) warp_arrive(block.dq_written[count % 2]);
  } else if (const RowView& to = args.params.grad_query) {
    if constexpr (Block::kBulkDq) {
      if (args.own_grad_query) {
        const OwnGradQuery<Block> own(args, block, item, visit, warp);
        if (has_any(flags, Visit::kResumed)) own.add_to(strip);
        if (has_any(flags, Visit::kContinued)) return own.store(strip);
      }
    }
    const int first_channel = Block::slice_start(item) + Block::dq_channel(warp / 4);
    const auto row = [&](int query) {
      return query < item.sequence.queries
                 ? to.row<tile::Element<Block::kType>>(item.batch, visit.head, item.sequence.query_start + query) +
                       first_channel
                 : nullptr;
    };
    uint32_t lane_row = tile::lane_row();
    ptx::pin(lane_row);  // Or the sum below is worked out before the main loop, and spilled.
    const int query = visit.tile * Block::kQueryTile + Block::dq_row(warp / 4) + warp % 4 * 16 + lane_row;
    strip.scale(args.params.problem.scale);
    tile::store_rows<Block::kType>(strip, {row(query), row(query + 8)}, args.params.problem.head_dim - first_channel);
  }
}

// Where a warp's strip of scores lies. Its rows are keys.
struct StripPlace {
  int batch;
  int head;
  int first_key;
  int first_query;
};

// The bias gradient is dS. This covers the cases that leave from registers; write_bias_tiles has the other.
template <class Block, int kQueries>
SDPA_DEVICE void write_grad_bias(const BackwardArgs& args, const Sequence& sequence, const StripPlace& place,
                                 const tile::Accumulator<kQueries>& grads) {
  if (const prepare::Strips& sum = args.grad_bias_sum) {
    const int matrix = prepare::BiasMatrices(args.params).index(place.batch, place.head);
    const int first_group = place.first_query / 8;
    reduce_strip(sum.at(matrix, place.first_key / 16, first_group),
                 place.first_key < sequence.keys ? sum.groups - first_group : 0, grads);
  } else if (const ScoreView& to = args.params.grad_bias; Block::kLoadsBias && to) {
    const int key = place.first_key + tile::lane_row(), query = place.first_query + tile::lane_column();
    auto* corner = static_cast<tile::Element<Block::kType>*>(to.data) + to.offset(place.batch, place.head, query, key);
#pragma unroll
    for (int i = 0; i < grads.kCount; ++i) {
      const int down = 8 * tile::half_of(i), across = tile::column_of(i);
      if (key + down < sequence.keys && query + across < sequence.queries)
        tile::store_element<Block::kType>(corner + to.offset(0, 0, across, down), grads[i]);
    }
  }
  __syncwarp();
}

}  // namespace sdpa_memeff::hopper
