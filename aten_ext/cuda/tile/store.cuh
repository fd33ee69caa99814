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

// Stores `columns` columns in a view of fp32 or of kType, at two offsets. A row with a negative one is left out. If
// `in_chunks`, the view is of kType and has aligned rows, and the last chunk may be filled up.
template <DType kType, int kColumns>
SDPA_DEVICE void store_scores(const Accumulator<kColumns>& from, const ScoreView& to, const int64_t (&offsets)[2],
                              int columns, bool in_chunks) {
  const auto store_elements = [&]<DType kViewType>() {
#pragma unroll
    for (int i = 0; i < from.kCount; ++i) {
      const int column = lane_column() + column_of(i);
      const int64_t offset = offsets[half_of(i)];
      if (offset < 0 || column >= columns) continue;
      store_element<kViewType>(static_cast<Element<kViewType>*>(to.data) + offset + column * to.key_stride, from[i]);
    }
  };
  if (in_chunks) {
    const auto row = [&](int half) {
      return offsets[half] < 0 ? nullptr : static_cast<Element<kType>*>(to.data) + offsets[half];
    };
    store_rows<kType>(from, {row(0), row(1)}, columns);
  } else if (kType == DType::f32 || to.dtype == DType::f32) {
    store_elements.template operator()<DType::f32>();
  } else {
    store_elements.template operator()<kType>();
  }
}

}  // namespace sdpa_memeff::tile
