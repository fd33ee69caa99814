// The backward kernel's spare warps, which take results from shared memory to global memory. Each follows the
// producer's items, and walks over the same tiles by itself.
#pragma once

#include "cuda/hopper/backward_block.cuh"
#include "cuda/ptx/global.cuh"

namespace sdpa_memeff::hopper {

template <class Block, class Follow>
SDPA_DEVICE void follow_items(Block& block, Follow follow) {
  for (uint32_t count = 0;; block.items.release(count++)) {
    const BackwardItem& item = block.items.receive(count);
    if (item.visits < 0) break;
    follow(item);
  }
  if (ptx::elect_one()) ptx::bulk_wait<0>();  // Shared memory must outlive the copies from it.
}

// Where one warp's strip of a dQ tile is summed, and how many of its groups exist.
struct GradQueryStrip {
  float* sum;
  int groups;

  template <class Block>
  SDPA_DEVICE static GradQueryStrip of(const BackwardArgs& args, const BackwardItem& item, int head, int tile,
                                       int warp) {
    const prepare::Strips& sums = args.grad_query_sum;
    const int first_query = tile * Block::kQueryTile + Block::dq_row(warp / 4) + warp % 4 * 16;
    const int first_group = (Block::slice_start(item) + Block::dq_channel(warp / 4)) / 8;
    float* strip =
        prepare::grad_query_strip(sums, args.params.problem, item.sequence, item.batch, head, first_query / 16);
    return {strip + first_group * prepare::Strips::kGroupFloats,
            first_query < item.sequence.queries ? smaller(sums.groups - first_group, Block::kDqChannels / 8) : 0};
  }
};

// Adds every second dQ tile to the sum; a twin takes the others, because the fences of a repeatable sum take about as
// long as a visit. For such a sum, it first waits until the later key tiles have added theirs. Where the consumers add
// from their registers, the waiting is all that is left to do.
template <class Block>
class GradQueryWriter {
 public:
  SDPA_DEVICE GradQueryWriter(const BackwardArgs& args, Block& block, int parity)
      : args_(args), block_(block), parity_(parity) {}

  SDPA_DEVICE void run() {
    if (Block::kBulkDq && parity_ == 0) warp_arrive(block_.dq_allowed[0]);
    follow_items(block_, [&](const BackwardItem& item) {
      for_each_visit(
          args_, item, [&](int head, int tile) { return inspect(item, head, tile); },
          [&](int head, int tile, int found) {
            if (count_ % 2 == parity_) write(item, head, tile, found - 1);
            ++count_;
          });
    });
  }

 private:
  // 0 for a tile that is skipped; otherwise 1 plus the value that its turn must reach.
  SDPA_DEVICE int inspect(const BackwardItem& item, int head, int tile) const {
    if (!content_flags(args_, item, head, tile, item.key_tile)) return 0;
    if (!args_.plan.ordered_dq) return 1;
    const int end = key_tiles_of<Block::kQueryTile, Block::kKeyTile>(item, tile).end;
    int later = item.key_tile + 1;
    while (later < end && !content_flags(args_, item, head, tile, later)) ++later;
    return later < end ? later + 2 : 1;
  }

  SDPA_DEVICE void write(const BackwardItem& item, int head, int tile, int turn) {
    const int64_t row = (item.batch * args_.params.problem.heads + head) * args_.stats.delta.length;
    const int slices = Block::kStreamed ? +args_.plan.slices : 1;
    int* turns = args_.grad_query_turns + (row / Block::kQueryTile + tile) * slices + Block::slice_of(item);
    if (turn && ptx::elect_one()) ptx::acquire_when_equal(turns, turn), ptx::fence_async_global();
    if constexpr (Block::kBulkDq) {
      add_strips(item, head, tile);
      if (args_.plan.ordered_dq && ptx::elect_one()) {
        // The wait alone is not enough: on an H100, the next block's additions then overtake in a few calls of 1000.
        ptx::bulk_wait<0>();
        ptx::fence_async_global();
        ptx::release(turns, item.key_tile + 1);
      }
    } else {
      warp_arrive(block_.dq_allowed[parity_]);
      wait_for_strips();
      if (ptx::elect_one()) ptx::release(turns, item.key_tile + 1);
    }
  }

  SDPA_DEVICE void add_strips(const BackwardItem& item, int head, int tile) {
    const GradQueryStrip first = GradQueryStrip::of<Block>(args_, item, head, tile, 0);
    const int groups = args_.grad_query_sum.groups, rows = item.sequence.queries - tile * Block::kQueryTile;
    wait_for_strips();
    if (ptx::elect_one()) {
      ptx::fence_async_shared();  // Here, it also covers the stores that the barrier has shown us.
#pragma unroll
      for (int warp = 0; warp < Block::Threads::kConsumerWarps; ++warp) {
        const auto& from = block_.dq_strips[warp];
        const int strip = Block::dq_row(warp / 4) / 16 + warp % 4, group = Block::dq_channel(warp / 4) / 8;
        if (16 * strip >= rows || group >= groups) continue;
        ptx::bulk_reduce_add(first.sum + (strip * groups + group) * prepare::Strips::kGroupFloats,
                             ptx::shared_address(from),
                             smaller(groups - group, Block::kDqChannels / 8) * sizeof(from[0]));
      }
      ptx::bulk_commit();
      ptx::bulk_wait_read<0>();
    }
    warp_arrive(block_.dq_allowed[1 - parity_]);  // The next visit needs the same buffer.
  }

  SDPA_DEVICE void wait_for_strips() { ptx::mbarrier_wait(block_.dq_written[parity_], count_ / 2 & 1); }

  const BackwardArgs& args_;
  Block& block_;
  const uint32_t parity_;
  uint32_t count_ = 0;  // Of the block's visits.
};

// A 16-bit bias gradient that is not summed is just dS, which dQ needs in shared memory anyway.
template <class Block>
SDPA_DEVICE void write_bias_tiles(const BackwardArgs& args, Block& block) {
  uint32_t visits = 0;
  follow_items(block, [&](const BackwardItem& item) {
    const auto inspect = [&](int head, int tile) { return content_flags(args, item, head, tile, item.key_tile); };
    for_each_visit(args, item, inspect, [&](int head, int tile, int) {
      const uint32_t count = Block::count_of_ds(visits++);
      if constexpr (Block::kWide) {
        block.score_ring.wait_full(count - 1);
        block.score_ring.release(count - 1);
      }
      const auto& grads = block.scores[block.score_ring.wait_full(count)];
      if (ptx::elect_one()) {
        grads.store(args.grad_bias, {args.grad_bias.origin(item.batch), head, tile * Block::kQueryTile,
                                     item.key_tile * Block::kKeyTile});
        ptx::bulk_commit();
        ptx::bulk_wait_read<0>();
      }
      block.score_ring.release(count);
    });
  });
}

}  // namespace sdpa_memeff::hopper
