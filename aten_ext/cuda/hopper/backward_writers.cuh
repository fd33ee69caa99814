// The backward kernel's spare warps, which take results from shared memory to global memory. Each follows the
// producer's items, and walks over the same tiles by itself. Those for dQ are in backward_dq_writer.cuh.
#pragma once

#include "cuda/hopper/backward_block.cuh"
#include "cuda/ptx/matrix.cuh"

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

// Adds a tile of dS to the fp32 sum for a bias that samples or heads share. The additions take long to leave the
// multiprocessor, so the consumers do not make them. Nor can TMA, which would add in the tile's own 16 bits.
template <class Block>
SDPA_DEVICE void add_bias_tile(const BackwardArgs& args, const BackwardItem& item, int head, int tile,
                               const typename Block::ScoreTile& grads) {
  constexpr int kGroupFloats = passes::GradAccum::kGroupFloats;
  constexpr int kBlocks = Block::kProducerRegisters > 24 ? 4 : 2;  // Of 16 queries, that are loaded together.
  const passes::GradAccum& sum = args.grad_bias_sum;
  const int first_key = item.key_tile * Block::kKeyTile, first_group = tile * Block::kQueryTile / 8;
  const int keys = smaller(item.sequence.keys - first_key, Block::kKeyTile), groups = sum.groups - first_group;
  const int matrix = passes::BiasMatrices(args.params).index(item.batch, head);
  float* strip = sum.at(matrix, first_key / 16, first_group) + 4 * tile::lane_index();
#pragma unroll 1
  for (int key = 0; key < keys; key += 16, strip += sum.groups * kGroupFloats) {
#pragma unroll
    for (int first = 0; first < Block::kQueryTile / 16; first += kBlocks) {
      uint32_t pairs[kBlocks][4];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        ptx::load_matrices_transposed(pairs[block], transposing_address(grads, key, 16 * (first + block)));
      }
#pragma unroll
      for (int n = 0; n < 2 * kBlocks; ++n) {
        const int group = 2 * first + n;
        if (n % 2 == 0 && group >= groups) break;  // Their number is even.
        const uint32_t* halves = pairs[n / 2] + n % 2 * 2;
        const float2 upper = ptx::unpack<Block::kType>(halves[0]), lower = ptx::unpack<Block::kType>(halves[1]);
        ptx::reduce_add(strip + group * kGroupFloats, upper.x, upper.y, lower.x, lower.y);
      }
    }
  }
}

// The gradient of a 16-bit bias is just dS, which dQ needs in shared memory anyway.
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
      if (args.plan.bias_grad == plan::BiasGradMode::reduced) {
        if constexpr (Block::kStagesBias) add_bias_tile<Block>(args, item, head, tile, grads);
      } else if (ptx::elect_one()) {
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
