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
