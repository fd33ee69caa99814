// The order in which persistent blocks take their work.
#pragma once

#include "core/host_device.h"

namespace sdpa_memeff::plan {

// An item is one tile of one stream; a stream is a head of a sample, or a share of one. Streams are taken a section at
// a time, as many as the L2 cache can serve. Within a section all tiles of rank 0 come first, then those of rank 1, so
// a kernel that ranks its tiles longest first finishes on short ones.
struct Schedule {
  int tiles;  // In each stream.
  int streams;
  int section;   // Streams in a section.
  int blocks;    // To launch.
  bool dynamic;  // Items are uneven, so blocks draw them from a counter instead of taking every blocks-th.

  struct Place {
    int stream;
    int rank;
  };

  SDPA_HOST_DEVICE int items() const { return tiles * streams; }

  SDPA_HOST_DEVICE Place place(int item) const {
    // The short section goes first: the last one needs many items to even out the finish.
    const int missing = section - 1 - (streams - 1) % section;
    const int index = (item / tiles + missing) / section;
    const int first = larger(index * section - missing, 0), size = (index + 1) * section - missing - first;
    const int within = item - first * tiles;
    return {first + within % size, within / size};
  }
};

// Which sample and head a stream belongs to.
struct StreamOrder {
  int batch;
  int heads;
  bool batch_inner;  // The samples share a bias, so they run together and read it from memory once.

  SDPA_HOST_DEVICE int batch_of(int index) const { return batch_inner ? index % batch : index / heads; }
  SDPA_HOST_DEVICE int head_of(int index) const { return batch_inner ? index / batch : index % heads; }
};

}  // namespace sdpa_memeff::plan
