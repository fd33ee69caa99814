// The backward kernel's spare warps, which take results from shared memory to global memory. Each follows the
// producer's items, and walks over the same tiles by itself. Those for dQ are in backward_dq_writer.cuh.
#pragma once

#include "cuda/hopper/backward_block.cuh"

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

// A 16-bit bias gradient that is not summed is just dS, which dQ needs in shared memory anyway.
template <class Block>
SDPA_DEVICE void write_bias_tiles(const BackwardArgs& args, Block& block) {
  uint32_t visits = 0;
  follow_items(block, [&](const BackwardItem& item) {
    const auto inspect = [&](int head, int tile) {
      return content_flags<Block>(args, item.batch, head, tile, item.key_tile);
    };
    for_each_visit(args, item, inspect, [&](int head, int tile, int) {
      const uint32_t count = Block::count_of_ds(visits++);
      if constexpr (Block::kWide) {
        block.score_ring.wait_full(count - 1);
        block.score_ring.release_unfenced(count - 1);
      }
      const auto& grads = block.scores[block.score_ring.wait_full(count)];
      if (ptx::elect_one()) {
        grads.store(args.grad_bias, {args.grad_bias.origin(item.batch), head, tile * Block::kQueryTile,
                                     item.key_tile * Block::kKeyTile});
        ptx::bulk_commit();
        ptx::bulk_wait_read<0>();
      }
      block.score_ring.release_unfenced(count);
    });
  });
}

}  // namespace sdpa_memeff::hopper
