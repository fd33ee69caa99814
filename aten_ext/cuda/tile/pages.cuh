// Reads a paged cache.
#pragma once

#include "core/pages.h"
#include "cuda/ptx/async_copy.cuh"

namespace sdpa_memeff::tile {

// Starts a copy of 16 bytes of a slot to shared memory. They are zeros unless `wanted`, and NaN if the page is missing.
SDPA_DEVICE void copy_from_slot(unsigned char* to, const void* from, Pages::Slot slot, bool wanted) {
  if (wanted && slot.page < 0) {
    *reinterpret_cast<uint4*>(to) = make_uint4(~0u, ~0u, ~0u, ~0u);
  } else {
    ptx::copy_async(ptx::shared_address(to), from, wanted);
  }
}

}  // namespace sdpa_memeff::tile
