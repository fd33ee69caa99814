// The order in which persistent blocks take their work.
#pragma once

#include "core/divisor.h"

namespace sdpa_memeff {

// A head slot is one head of one sample, or a split or slice of one, and an item is one of its tiles. Slots are taken a
// section at a time, as many as the L2 cache can serve. Within a section all tiles of rank 0 come first, then those of
// rank 1, so a kernel that ranks its tiles longest first finishes on short ones. With a work list, a slot spans all the
// samples, and a rank is a place in that list.
struct Schedule {
  int tiles;  // In each slot. With a work list, the most that it can hold.
  int slots;
  Divisor section;       // Slots in a section.
  Divisor last_section;  // At least as large, with enough items to even out the finish.
  int blocks;            // To launch.
  bool dynamic;          // A block takes its next item from a shared counter, instead of every blocks-th.

  struct Place {
    int slot;
    int rank;
  };

  // `ranks` is `tiles`, or the length of the work list.
  SDPA_HOST_DEVICE Place place(int item, int ranks) const {
    const int slot = static_cast<uint32_t>(item) / static_cast<uint32_t>(ranks);
    const bool in_last = slot >= slots - last_section;
    const int first = in_last ? slots - last_section : slot - section.remainder(slot);
    const Divisor size = in_last ? last_section : section;
    const int within = item - first * ranks;
    return {first + size.remainder(within), size.quotient(within)};
  }
};

// Which sample and head a slot belongs to.
struct SlotOrder {
  Divisor batch;
  Divisor heads;
  bool batch_inner;  // The samples share a bias, so they run together and read it from memory once.

  SDPA_HOST_DEVICE int batch_of(int index) const {
    return batch_inner ? batch.remainder(index) : heads.quotient(index);
  }
  SDPA_HOST_DEVICE int head_of(int index) const { return batch_inner ? batch.quotient(index) : heads.remainder(index); }
};

}  // namespace sdpa_memeff
