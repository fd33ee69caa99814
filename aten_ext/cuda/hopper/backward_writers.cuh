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
    const int first_group = Block::dq_channel(warp / 4) / 8;
    float* strip =
        prepare::grad_query_strip(sums, args.params.problem, item.sequence, item.batch, head, first_query / 16);
    return {strip + first_group * prepare::Strips::kGroupFloats,
            first_query < item.sequence.queries ? smaller(sums.groups - first_group, Block::kDqChannels / 8) : 0};
  }
};

// Adds one warpgroup's part of each dQ tile to the sum. For a repeatable sum, it first waits until the later key
// tiles have added theirs. Where the warpgroup adds from its registers, the waiting is all that is left to do.
template <class Block>
class GradQueryWriter {
 public:
  SDPA_DEVICE GradQueryWriter(const BackwardArgs& args, Block& block, int warpgroup)
      : args_(args), block_(block), warpgroup_(warpgroup) {}

  SDPA_DEVICE void run() {
    if (Block::kBulkDq) allow();
    follow_items(block_, [&](const BackwardItem& item) {
      for_each_visit(
          args_, item, [&](int head, int tile) { return inspect(item, head, tile); },
          [&](int head, int tile, int found) { write(item, head, tile, found - 1); });
    });
  }

 private:
  // 0 for a tile that is skipped; otherwise 1 plus the value that its turn must reach.
  SDPA_DEVICE int inspect(const BackwardItem& item, int head, int tile) const {
    if (!content_flags(args_, item, head, tile, item.key_tile)) return 0;
    if (!args_.plan.ordered_dq) return 1;
    const int end = tiles_of(item.sequence.keys_seen_by_any(queries_of(item, tile)), Block::kKeyTile).end;
    int later = item.key_tile + 1;
    while (later < end && !content_flags(args_, item, head, tile, later)) ++later;
    return later < end ? later + 2 : 1;
  }

  SDPA_DEVICE static Range queries_of(const BackwardItem& item, int tile) {
    return {tile * Block::kQueryTile, smaller((tile + 1) * Block::kQueryTile, item.sequence.queries)};
  }

  SDPA_DEVICE void write(const BackwardItem& item, int head, int tile, int turn) {
    const int64_t row = (item.batch * args_.params.problem.heads + head) * args_.stats.delta.length;
    int* turns = args_.grad_query_turns + 2 * (row / Block::kQueryTile + tile) + warpgroup_;
    if (turn && ptx::elect_one()) ptx::acquire_when_equal(turns, turn);
    if constexpr (Block::kBulkDq) {
      add_strips(item, head, tile);
      if (args_.plan.ordered_dq && ptx::elect_one()) {
        // The additions are complete in the L2 cache, where the next ones happen too, so a fence would only cost time.
        ptx::bulk_wait<0>();
        *static_cast<volatile int*>(turns) = item.key_tile + 1;
      }
    } else {
      allow();
      wait_for_strips();
      if (ptx::elect_one()) ptx::release(turns, item.key_tile + 1);
    }
  }

  SDPA_DEVICE void add_strips(const BackwardItem& item, int head, int tile) {
    const GradQueryStrip first = GradQueryStrip::of<Block>(args_, item, head, tile, 4 * warpgroup_);
    const int rows = item.sequence.queries - tile * Block::kQueryTile - Block::dq_row(warpgroup_);
    const int strips = first.groups > 0 ? ceil_div(rows, 16) : 0;
    wait_for_strips();
    if (ptx::elect_one()) {
      ptx::fence_async_shared();  // Here, it also covers the stores that the barrier has shown us.
#pragma unroll
      for (int warp = 0; warp < 4; ++warp) {
        const auto& strip = block_.dq_strips[4 * warpgroup_ + warp];
        float* sum = first.sum + warp * args_.grad_query_sum.groups * prepare::Strips::kGroupFloats;
        if (warp < strips) ptx::bulk_reduce_add(sum, ptx::shared_address(strip), first.groups * sizeof(strip[0]));
      }
      ptx::bulk_commit();
      ptx::bulk_wait_read<0>();
    }
    allow();
  }

  SDPA_DEVICE void wait_for_strips() { ptx::mbarrier_wait(block_.dq_written[warpgroup_], count_++ & 1); }
  SDPA_DEVICE void allow() { warp_arrive(block_.dq_allowed[warpgroup_]); }

  const BackwardArgs& args_;
  Block& block_;
  const int warpgroup_;
  uint32_t count_ = 0;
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
