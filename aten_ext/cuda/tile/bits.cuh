// One bit for each score that a thread holds. Masks, causal edges, windows and lengths all come down to these bits,
// which the hardware turns into predicates several at a time.
#pragma once

#include <cmath>

#include "core/visibility.h"
#include "cuda/tile/fragment.cuh"

namespace sdpa_memeff::tile {

template <int kColumns>
struct ScoreBits {
  static_assert(kColumns <= 128, "a row's bits must fit one word");

  // Bit n of rows[half] stands for the thread's n-th column, so a range of columns is a range of bits.
  uint32_t rows[2] = {~0u, ~0u};

  SDPA_DEVICE bool operator[](int i) const { return rows[half_of(i)] >> bit_of(i) & 1; }
  SDPA_DEVICE void keep_if(int i, bool shown) { rows[half_of(i)] &= shown ? ~0u : ~(1u << bit_of(i)); }

  // Keeps only these columns of a row, in a tile that starts at `first_column`.
  SDPA_DEVICE void keep_range(int half, Range columns, int first_column) {
    rows[half] &= columns_before(columns.end, first_column) & ~columns_before(columns.begin, first_column);
  }

  // For a strip whose rows are keys, from `first_key` on: keeps only what each query's range shows. A lane reads the
  // ranges of two queries and works out which of the 16 keys they see, and the lanes then trade those bits.
  SDPA_DEVICE void keep_ranges_of_columns(const KeyRanges& ranges, int batch, int first_query, int queries,
                                          int first_key) {
    const auto keys_seen_by = [&](int query) {
      const Range keys = ranges.at(batch, smaller(query, queries - 1));
      const auto keys_before = [&](int key) { return (1u << (clamp(key, first_key, first_key + 16) - first_key)) - 1; };
      return keys_before(keys.end) & ~keys_before(keys.begin);
    };
    const int lane = fresh_lane_index();
    uint32_t seen[2] = {}, pair = 0;
#pragma unroll
    for (int column = 0; column < kColumns; column += 32) {
      const int query = first_query + column + 2 * lane;
      if (column % 64 == 0) pair = keys_seen_by(query) | keys_seen_by(query + 1) << 16;
      uint32_t bytes = 0;  // For each of the two queries and the two halves, one bit in two.
#pragma unroll
      for (int group = 0; group < 4; ++group) {
        const uint32_t theirs = __shfl_sync(kAllLanes, pair, column % 64 / 2 + 4 * group + lane % 4);
        bytes |= (theirs >> lane / 4 & 0x01010101) << 2 * group;
      }
      bytes |= bytes >> 15;
      seen[0] |= (bytes & 0xff) << column / 4;
      seen[1] |= (bytes >> 8 & 0xff) << column / 4;
    }
    rows[0] &= seen[0];
    rows[1] &= seen[1];
  }

  // Keeps only what a mask summary shows. `tile` is [tile rows][4 lanes of a quad].
  SDPA_DEVICE void keep_summary(int half, const uint32_t* tile, int row) {
    rows[half] &= tile[row * 4 + lane_index() % 4];
  }

  // Sets the elements whose bit is clear to `fill`.
  SDPA_DEVICE void select(Accumulator<kColumns>& scores, float fill) const {
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) scores[i] = (*this)[i] ? scores[i] : fill;
  }

 private:
  SDPA_DEVICE static int bit_of(int i) { return i / 4 * 2 + i % 2; }
  SDPA_DEVICE static uint32_t columns_before(int column, int first_column) {
    const uint32_t past_mine = larger(column - first_column - lane_column(), 0);
    return __funnelshift_lc(~0u, 0, (past_mine + 7) / 8 + (past_mine + 6) / 8);  // So many ones, up to 32.
  }
};

}  // namespace sdpa_memeff::tile
