// How a call's items are split and ordered, to keep every multiprocessor busy and their data in the cache.
#pragma once

#include "plan/schedule.h"

namespace sdpa_memeff::plan {

// Items that may be split to keep more multiprocessors busy. Times are in tiles.
struct Splittable {
  int64_t items;
  int tiles;            // Of the longest item.
  double evenness = 1;  // The mean item's share of that.
  double item_time;     // To start and finish one.
  double merge_time;
  int most_splits;
};

// The splits that finish soonest. Their partial results never take the memory of more than four rounds of items.
int best_splits(const Splittable& work, int multiprocessors);

int largest_divisor(int number, int at_most);

struct Workload {
  int tiles;
  int64_t streams;
  int slots;  // Blocks that the GPU runs at once.
  int64_t
      together;  // Neighbouring streams that read the same data, and may wait for each other. No section parts them.
  int64_t shared_bytes;  // What every tile of such a group reads.
  bool uneven;
  int fewest_streams = 1;  // In a section.
};

// Throws if there are too many items to count in 32 bits.
Schedule make_schedule(const Workload& work);

}  // namespace sdpa_memeff::plan
