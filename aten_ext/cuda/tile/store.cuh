// Writes an accumulator to rows in global memory.
#pragma once

#include "cuda/tile/element.cuh"
#include "cuda/tile/fragment.cuh"

namespace sdpa_memeff::tile {

// Afterwards, word w of a quad's lane l is what word l of lane w was.
SDPA_DEVICE void transpose_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane_index() & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const uint32_t received = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[low + distance], distance);
      words[low] = upper ? received : words[low];
      words[low + distance] = upper ? words[low + distance] : received;
    }
  }
}

// Stores the first `columns` columns, a whole number of 16-byte chunks, of this thread's two rows. A null row is left
// out. The whole warp must call this.
template <DType kType, int kColumns>
SDPA_DEVICE void store_rows(const Accumulator<kColumns>& from, Element<kType>* const (&rows)[2], int columns) {
  if constexpr (kType == DType::f32) {
#pragma unroll
    for (int i = 0; i < from.kCount; i += 2) {
      const int column = lane_column() + column_of(i);
      if (rows[half_of(i)] && column < columns) {
        *reinterpret_cast<float2*>(rows[half_of(i)] + column) = make_float2(from[i], from[i + 1]);
      }
    }
  } else {
    // A quad trades pairs until each lane has 16 adjacent bytes, so that every store fills whole sectors.
#pragma unroll
    for (int first = 0; first < kColumns; first += 32) {
      const int column = first + 4 * lane_column();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t words[4] = {};
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          const int i = first / 2 + 4 * w + 2 * half;
          if (i < from.kCount) words[w] = ptx::pack<kType>(from[i], from[i + 1]);
        }
        transpose_quad(words);
        if (rows[half] && column < smaller(columns, kColumns)) {
          *reinterpret_cast<uint4*>(rows[half] + column) = make_uint4(words[0], words[1], words[2], words[3]);
        }
      }
    }
  }
}

}  // namespace sdpa_memeff::tile
