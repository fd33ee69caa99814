// How the blocks that add to one tile of dQ find out which of them is the first, and which the last.
#pragma once

#include "core/host_device.h"

namespace sdpa_memeff::prepare {

struct alignas(8) Tally {
  // The high half counts the key tiles that visit these queries, and the low half those that have drawn a ticket. The
  // planner allows no more than a few dozen.
  uint32_t tickets;
  int steps;  // Done so far: the clearing of the sum, and each addition to it.

  SDPA_HOST_DEVICE static Tally expecting(uint32_t visitors) { return {visitors << 16, 0}; }
  SDPA_HOST_DEVICE static int visitors(uint32_t tickets) { return tickets >> 16; }
  SDPA_HOST_DEVICE static int drawn(uint32_t tickets) { return tickets & 0xffff; }
};

}  // namespace sdpa_memeff::prepare
