// In a small fp32 call, a block of the forward kernel starts by cutting the pieces of K and V that its one item will
// load. Blocks that share rows write the same bits to the same place, so none has to wait for another.
#pragma once

#include "cuda/hopper/forward_item.cuh"
#include "cuda/passes/pieces.cuh"

namespace sdpa_memeff::hopper {

// This code runs once, so a longer unrolling loses more on fetching it than it gains.
template <class Block>
SDPA_DEVICE void cut_key_tiles(const passes::Cut& cut, const ForwardItem& item, const Candidates& tiles) {
  using passes::Octet;
  constexpr int kInFlight = 3, kThreads = Block::Threads::kThreads, kKeyTile = Block::kKeyTile;
  const passes::RowTensor& from = cut.from;
  const int batch = from.batch > 1 ? item.batch : 0, head = from.heads > 1 ? item.key_head : 0;
  const int rows = tiles.count * kKeyTile, across = ceil_div(from.channels, Octet::kCount);
#pragma unroll 1
  for (int first = threadIdx.x; first < rows * across; first += kInFlight * kThreads) {
    Octet::Place places[kInFlight];
    Octet octets[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int index = first + i * kThreads, n = index / across;
      const int row = item.sequence.key_start + tiles.tile(n / kKeyTile) * kKeyTile + n % kKeyTile;
      places[i] = {batch, head, n < rows ? row : from.rows, index % across * Octet::kCount};
      octets[i] = Octet::load(from, places[i]);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (places[i].row < from.rows) octets[i].template store_pieces<tile::kBf16x3>(cut, places[i]);
    }
  }
}

// The whole block calls this, and must meet before TMA reads the pieces.
template <class Block>
SDPA_DEVICE void cut_own_pieces(const ForwardArgs& args) {
  const ForwardItem item = find_forward_item(args, args.plan.schedule.place(blockIdx.x));
  const Candidates tiles = key_tiles(args, item, Block::kQueryTile, Block::kKeyTile);
#pragma unroll 1
  for (const passes::Cut& cut : args.cuts.tensors) cut_key_tiles<Block>(cut, item, tiles);
  ptx::fence_async_global();
}

}  // namespace sdpa_memeff::hopper
