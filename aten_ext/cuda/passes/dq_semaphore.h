// How the blocks that add to one tile of dQ wait for each other. See hopper/backward_dq_writer.cuh.
#pragma once

#include "core/host_device.h"

namespace sdpa_memeff::passes {

struct alignas(8) DqSemaphore {
  // For DqMode::fused. The high half is how many key tiles visit these queries, and the low half how many have arrived.
  uint32_t arrivals;
  int progress;  // What the visitors wait for.

  SDPA_HOST_DEVICE static DqSemaphore expecting(uint32_t visitors) { return {visitors << 16, 0}; }
  SDPA_HOST_DEVICE static int expected(uint32_t arrivals) { return arrivals >> 16; }
  SDPA_HOST_DEVICE static int arrived(uint32_t arrivals) { return arrivals & 0xffff; }
};

}  // namespace sdpa_memeff::passes
