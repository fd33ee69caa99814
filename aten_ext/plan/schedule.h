// The order in which persistent blocks take their work.
#pragma once

#include "plan/divisor.h"

namespace sdpa_memeff::plan {

// An item is one tile of one stream; a stream is a head of a sample, or a share of one. Streams are taken a section at
// a time, as many as the L2 cache can serve. Within a section all tiles of rank 0 come first, then those of rank 1, so
// a kernel that ranks its tiles longest first finishes on short ones.
struct Schedule {
  Divisor tiles;  // In each stream.
  int streams;
  Divisor section;       // Streams in a section.
  Divisor last_section;  // At least as large, with enough items to even out the finish.
  int blocks;            // To launch.
  bool dynamic;          // Items are uneven, so blocks draw them from a counter instead of taking every blocks-th.

  struct Place {
    int stream;
    int rank;
  };

  SDPA_HOST_DEVICE int items() const { return tiles * streams; }

  SDPA_HOST_DEVICE Place place(int item) const {
    const int stream = tiles.quotient(item);
    const bool in_last = stream >= streams - last_section;
    const int first = in_last ? streams - last_section : stream - section.remainder(stream);
    const Divisor size = in_last ? last_section : section;
    const int within = item - first * tiles;
    return {first + size.remainder(within), size.quotient(within)};
  }
};

// Which sample and head a stream belongs to.
struct StreamOrder {
  Divisor batch;
  Divisor heads;
  bool batch_inner;  // The samples share a bias, so they run together and read it from memory once.

  SDPA_HOST_DEVICE int batch_of(int index) const {
    return batch_inner ? batch.remainder(index) : heads.quotient(index);
  }
  SDPA_HOST_DEVICE int head_of(int index) const { return batch_inner ? batch.quotient(index) : heads.remainder(index); }
};

}  // namespace sdpa_memeff::plan
