// A thread's place in its block.
#pragma once

#include "cuda/tile/fragment.cuh"

namespace sdpa_memeff::portable {

// Among a block's rows: the first of this warp's, and this thread's two.
SDPA_DEVICE int warp_row(uint32_t thread = threadIdx.x) { return thread / 32 * 16; }
SDPA_DEVICE int row_in_block(int half, uint32_t thread = threadIdx.x) {
  return warp_row(thread) + thread % 32 / 4 + 8 * half;
}

// The first row of one of this warp's strips. Where a block has more warps than it takes to cover its rows, they wrap.
template <class C>
SDPA_DEVICE int strip_row(int strip, uint32_t thread = threadIdx.x) {
  return warp_row(thread) * C::kStrips % C::kRows + 16 * strip;
}

// See PortableVariant::shares.
template <class C>
SDPA_DEVICE int share_of_warp(uint32_t thread = threadIdx.x) {
  return C::kShares == 1 ? 0 : warp_row(thread) * C::kStrips / C::kRows;
}

template <class C, class Function>
SDPA_DEVICE void for_each_strip(Function function) {
#pragma unroll
  for (int strip = 0; strip < C::kStrips; ++strip) function(strip);
}

// For a condition on which a warp's lanes agree. The vote tells the compiler so, which spares each shuffle under that
// condition a second version for divergent lanes.
SDPA_DEVICE bool in_whole_warp(bool condition) { return __any_sync(tile::kAllLanes, condition); }

}  // namespace sdpa_memeff::portable
