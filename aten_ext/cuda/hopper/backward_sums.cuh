// The two gradients that several blocks contribute to: dQ, and the bias's.
#pragma once

#include "cuda/hopper/backward_block.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/tile/store.cuh"

namespace sdpa_memeff::hopper {

// Adds a warp's accumulator to the first `groups` groups of a strip. See prepare::Strips.
template <int kColumns>
SDPA_DEVICE void reduce_strip(float* strip, int groups, const tile::Accumulator<kColumns>& from) {
#pragma unroll
  for (int group = 0; group < kColumns / 8; ++group) {
    if (group >= groups) break;
    const int i = 4 * group;
    ptx::reduce_add(strip + group * prepare::Strips::kGroupFloats + 4 * tile::lane_index(), from[i], from[i + 1],
                    from[i + 2], from[i + 3]);
  }
}

// One warp's way out for its strip of each dQ tile. Warps do not wait for each other here.
template <class Block>
class GradQueryWriter {
 public:
  using Strip = tile::Accumulator<Block::kDqChannels>;

  SDPA_DEVICE GradQueryWriter(const BackwardArgs& args, Block& block, int warp)
      : args_(args), block_(block), warp_(warp) {}

  // Of this warp's warpgroup, in the tile.
  SDPA_DEVICE int first_row() const { return Block::kDqByRows ? warp_ / 4 * 64 : 0; }
  SDPA_DEVICE int first_channel() const { return Block::kDqByRows ? 0 : warp_ / 4 * Block::kDqChannels; }

  // Call this while the product is still running. Where the order of additions is fixed, it waits for this block's
  // turn.
  SDPA_DEVICE void await_turn(const BackwardItem& item, const Visit& visit) {
    if (!args_.plan.ordered_dq) return;
    const int64_t tile = matrix(item, visit) * (args_.stats.delta.length / Block::kQueryTile) + visit.tile;
    held_turn_ = args_.grad_query_turns + tile * Block::Threads::kConsumerWarps + warp_;
    if (tile::lane_index() == 0 && visit.turn) ptx::acquire_when_equal(held_turn_, visit.turn);
    __syncwarp();
  }

  // Call this well after write(), so that the addition has had time to land, and before the next await_turn().
  SDPA_DEVICE void pass_turn(const BackwardItem& item) {
    if (!args_.plan.ordered_dq || !held_turn_) return;
    __syncwarp();
    if (tile::lane_index() == 0) {
      if constexpr (Block::kBulkDq) ptx::bulk_wait<0>();
      ptx::release(held_turn_, item.key_tile + 1);
    }
    held_turn_ = nullptr;
  }

  SDPA_DEVICE void write(const BackwardItem& item, const Visit& visit, Strip& strip) const {
    const int first_query = visit.tile * Block::kQueryTile + first_row() + warp_ % 4 * 16;
    if (args_.grad_query_sum) {
      const prepare::Strips& sum = args_.grad_query_sum;
      const int groups = smaller(sum.groups - first_channel() / 8, Block::kDqChannels / 8);
      if (first_query >= item.sequence.queries || groups <= 0) return;
      add(sum.at(matrix(item, visit), first_query / 16, first_channel() / 8), groups, strip);
    } else if (args_.params.grad_query) {
      const auto row = [&](int query) {
        auto* start = args_.params.grad_query.template row<tile::Element<Block::kType>>(item.batch, visit.head, query);
        return query < item.sequence.queries ? start + first_channel() : nullptr;
      };
      const int query = first_query + tile::lane_row();
      strip.scale(args_.params.problem.scale);
      tile::store_rows<Block::kType>(strip, {row(query), row(query + 8)},
                                     args_.params.problem.head_dim - first_channel());
    }
  }

 private:
  SDPA_DEVICE int64_t matrix(const BackwardItem& item, const Visit& visit) const {
    return item.batch * args_.params.problem.heads + visit.head;
  }

  SDPA_DEVICE void add(float* to, int groups, const Strip& strip) const {
    if constexpr (Block::kBulkDq) {
      auto& staged = block_.dq_strips[warp_];
      if (tile::lane_index() == 0) ptx::bulk_wait_read<0>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < strip.kCount; i += 4) {
        staged[i / 4][tile::lane_index()] = make_float4(strip[i], strip[i + 1], strip[i + 2], strip[i + 3]);
      }
      ptx::fence_async_shared();
      __syncwarp();
      if (tile::lane_index() == 0) {
        ptx::bulk_reduce_add(to, ptx::shared_address(staged), groups * sizeof(staged[0]));
        ptx::bulk_commit();
      }
    } else {
      reduce_strip(to, groups, strip);
    }
  }

  const BackwardArgs& args_;
  Block& block_;
  const int warp_;
  int* held_turn_ = nullptr;
};

// Where a warp's strip of scores lies. Its rows are keys.
struct StripPlace {
  int batch;
  int head;
  int first_key;
  int first_query;
};

// The bias gradient is dS. This covers the cases that leave from registers; a 16-bit one that is not summed leaves by
// TMA, from the tile that dQ needs anyway.
template <DType kType, int kQueries>
SDPA_DEVICE void write_grad_bias(const BackwardArgs& args, const Sequence& sequence, const StripPlace& place,
                                 const tile::Accumulator<kQueries>& grads) {
  if (const prepare::Strips& sum = args.grad_bias_sum) {
    if (place.first_key >= sequence.keys) return;
    const int matrix = prepare::BiasMatrices(args.params).index(place.batch, place.head);
    const int first_group = place.first_query / 8;
    reduce_strip(sum.at(matrix, place.first_key / 16, first_group), sum.groups - first_group, grads);
  } else if (const ScoreView& to = args.params.grad_bias; kType == DType::f32 && to) {
    const int key = place.first_key + tile::lane_row(), query = place.first_query + tile::lane_column();
    float* corner = static_cast<float*>(to.data) + to.offset(place.batch, place.head, query, key);
#pragma unroll
    for (int i = 0; i < grads.kCount; ++i) {
      const int down = 8 * tile::half_of(i), across = tile::column_of(i);
      if (key + down < sequence.keys && query + across < sequence.queries)
        corner[to.offset(0, 0, across, down)] = grads[i];
    }
  }
}

}  // namespace sdpa_memeff::hopper
