// The dropout stream of core/dropout.h, drawn for a strip of scores. Strips start on multiples of 16 both ways.
#pragma once

#include "core/dropout.h"
#include "cuda/tile/bits.cuh"

namespace sdpa_memeff::tile {

// Whether the draw in a word's low or high half is kept, by one comparison. `threshold` is below 2^16.
SDPA_DEVICE bool is_kept(uint32_t word, bool high, uint32_t threshold) {
  return (high ? word : word << 16) >= threshold << 16;
}

// p = 1 has threshold 2^16, but also keep_scale 0, so it does no harm to keep a few scores.
SDPA_DEVICE uint32_t short_threshold(const Dropout& dropout) { return smaller(dropout.threshold, 0xffffu); }

// Calls drop_one(i) for each dropped element of a strip whose rows are queries. Each 16x16 block costs one Philox call.
template <int kKeys, class DropOne>
SDPA_DEVICE void for_each_dropped(const Dropout& dropout, uint32_t batch_head, int first_query, int first_key,
                                  DropOne drop_one) {
  const DropoutStream stream(dropout);
  const uint32_t threshold = short_threshold(dropout);
  const uint32_t query_group = DropoutStream::query_group(first_query + lane_row());
  const uint32_t key_group = DropoutStream::key_group(first_key + lane_column());
#pragma unroll
  for (int block = 0; block < kKeys / 16; ++block) {
    const Draws draws = stream.draw(batch_head, query_group, key_group + block * DropoutStream::key_group(16));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (!is_kept(draws.words[i / 2], i % 2, threshold)) drop_one(8 * block + i);
    }
  }
}

template <int kKeys>
SDPA_DEVICE void drop(Accumulator<kKeys>& weights, const Dropout& dropout, uint32_t batch_head, int first_query,
                      int first_key) {
  for_each_dropped<kKeys>(dropout, batch_head, first_query, first_key, [&](int i) { weights[i] = 0.f; });
}

template <DType kType, int kKeys>
SDPA_DEVICE void drop(Operand<kType, kKeys, 1>& weights, const Dropout& dropout, uint32_t batch_head, int first_query,
                      int first_key) {
  for_each_dropped<kKeys>(dropout, batch_head, first_query, first_key,
                          [&](int i) { weights.blocks[0][i / 8][i / 2 % 4] &= i % 2 ? 0x0000ffff : 0xffff0000; });
}

// The kept elements of a strip whose rows are keys.
//
// Here a thread needs half of each of two calls, and lane ^ 4 needs the other halves. So the lane with the even key
// draws for the even query, its partner for the odd one, and they trade the results, packed to bits, in one shuffle.
template <int kQueries>
SDPA_DEVICE ScoreBits<kQueries> kept_transposed(const Dropout& dropout, uint32_t batch_head, int first_query,
                                                int first_key) {
  const DropoutStream stream(dropout);
  const uint32_t threshold = short_threshold(dropout);
  const bool odd = lane_row() % 2;
  const uint32_t query_group = DropoutStream::query_group(first_query + lane_column() + odd);
  const uint32_t key_group = DropoutStream::key_group(first_key + lane_row());

  uint32_t drawn[2] = {};  // For my queries: even bits are the even key's, odd bits the odd key's.
#pragma unroll
  for (int block = 0; block < kQueries / 16; ++block) {
    const Draws draws = stream.draw(batch_head, query_group + block * DropoutStream::query_group(16), key_group);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (is_kept(draws.words[i / 2], i % 2, threshold)) drawn[i / 4] |= 1u << (4 * block + i % 4);
    }
  }

  constexpr uint32_t kEven = 0x55555555;
  ScoreBits<kQueries> kept;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t mine = drawn[half], theirs = __shfl_xor_sync(kAllLanes, mine, 4);
    kept.rows[half] = odd ? (theirs >> 1 & kEven) | (mine & ~kEven) : (mine & kEven) | (theirs << 1 & ~kEven);
  }
  return kept;
}

}  // namespace sdpa_memeff::tile
