#include "plan/sharing_out.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

namespace sdpa_memeff::plan {

// The H100's L2 holds 50 MB, but keeps a copy in each half of the chip. Beside a short stream's shared data, as much
// again passes through it, and the next section starts before this one has ended.
constexpr int64_t kSectionBytes = 4 << 20, kLastSectionBytes = 24 << 20;
constexpr int kLongStream = 8;  // In tiles.

int best_splits(const Splittable& work, int multiprocessors) {
  const int64_t most_items = (work.evenness < 1 ? 4 : 2) * multiprocessors;
  int best = 1;
  double best_time = std::numeric_limits<double>::max();
  for (int splits = 1; splits == 1 || (splits <= work.most_splits && work.items * splits <= most_items); ++splits) {
    const double rounds = 1. * work.items * splits / multiprocessors, tiles = ceil_div(work.tiles, splits);
    const double busy = work.evenness < 1 ? rounds * (work.evenness * tiles + work.item_time)
                                          : std::ceil(rounds) * (tiles + work.item_time);
    const double time = std::max(busy, tiles + work.item_time) + (splits > 1 ? work.merge_time : 0);
    if (time < 0.95 * best_time) best = splits, best_time = time;
  }
  return best;
}

int largest_divisor(int number, int at_most) {
  int divisor = clamp(at_most, 1, number);
  while (number % divisor) --divisor;
  return divisor;
}

Schedule make_schedule(const Workload& work) {
  const int64_t items = work.tiles * work.streams;
  if (items > INT32_MAX / 2) throw std::runtime_error("sdpa_memeff: the call has more than 2^30 tiles of rows");
  const int64_t cached_groups = work.uneven ? kSectionBytes / work.shared_bytes : 1;
  const int64_t groups = std::max(cached_groups, ceil_div<int64_t>(work.fewest_streams, work.together));
  const int streams = static_cast<int>(work.streams);
  const int section = static_cast<int>(std::min(work.streams, groups * work.together));
  // More than a round of items keeps the other blocks busy beside the longest. Long streams repay a third round, as
  // far as the cache holds it.
  int64_t to_even_out = ceil_div(3 * work.slots / 2, work.tiles);
  if (work.tiles >= kLongStream) {
    to_even_out = clamp(kLastSectionBytes / work.shared_bytes * work.together, to_even_out, 2 * to_even_out);
  }
  const int at_the_end = static_cast<int>(clamp<int64_t>(work.uneven ? to_even_out : 1, section, streams));
  return {.tiles = work.tiles,
          .streams = streams,
          .section = section,
          .last_section = at_the_end + (streams - at_the_end) % section,
          .blocks = static_cast<int>(std::min<int64_t>(items, work.slots)),
          .dynamic = work.uneven && items > work.slots};
}

}  // namespace sdpa_memeff::plan
