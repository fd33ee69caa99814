// How the items of a Hopper pass are split and ordered, to keep every multiprocessor busy and their data in the cache.
#include <algorithm>
#include <stdexcept>

#include "plan/planners.h"

namespace sdpa_memeff::plan {

int keys_reached(const Problem& problem, int rows) {
  return static_cast<int>(std::min(1. * problem.keys, 1. * problem.band.before + problem.band.after + 2 * rows));
}

int keys_visited(const Problem& problem, int rows) {
  if (!problem.band.bounded() && !problem.mask && !problem.ranges) return problem.keys;
  return smaller(keys_reached(problem, rows), problem.keys / 2 + rows);
}

// A summary takes launches, and reads every tile that it lets a kernel skip. So the pass must be long, and do more with
// a tile than read it.
bool repays_bias_summary(const Problem& problem, int query_tile, int key_tile, double effort, const Target& target) {
  const Tuning& tuning = *target.tuning;
  const ScoreView& bias = problem.bias;
  if (!bias || problem.keys <= key_tile) return false;
  effort *= effort_of_inputs(problem, tuning);
  if (effort * problem.readers_of(bias) < tuning.summary_effort_per_byte * size_of(bias.dtype)) return false;

  const double scores =
      1. * problem.batch * problem.heads * round_up(problem.queries, query_tile) * round_up(problem.keys, key_tile);
  const double fewest = bias.head_stride && bias.query_stride ? tuning.summary_scores_per_head : tuning.summary_scores;
  return effort * scores >= fewest * target.device.multiprocessors;
}

int best_splits(const Splittable& work, const Target& target) {
  const int multiprocessors = target.device.multiprocessors;
  const int64_t most_items = (work.evenness < 1 ? 4 : 2) * multiprocessors;
  int best = 1;
  double best_time = std::numeric_limits<double>::max();
  for (int splits = 1; splits == 1 || (splits <= work.most_splits && work.items * splits <= most_items); ++splits) {
    const double rounds = 1. * work.items * splits / multiprocessors, tiles = ceil_div(work.tiles, splits);
    const double busy = work.evenness < 1 ? rounds * (work.evenness * tiles + work.item_time)
                                          : std::ceil(rounds) * (tiles + work.item_time);
    const double time = std::max(busy, tiles + work.item_time) + (splits > 1 ? work.merge_time : 0);
    if (time >= (1 - target.tuning->split_gain) * best_time) continue;
    best = splits;
    best_time = time;
  }
  return best;
}

int largest_divisor(int number, int at_most) {
  int divisor = clamp(at_most, 1, number);
  while (number % divisor) --divisor;
  return divisor;
}

SlotOrder order_slots(const Problem& problem, int heads, const Listing& listing) {
  if (listing) return {1, heads, false};
  const ScoreView& bias = problem.bias;
  return {problem.batch, heads, bias && bias.batch_stride == 0 && bias.head_stride != 0 && bias.query_stride != 0};
}

Schedule make_schedule(const Workload& work, const Tuning& tuning) {
  const int ranks = work.listing ? work.listing.capacity : work.tiles;
  const int64_t items = ranks * work.slots;
  if (items > INT32_MAX / 2) throw std::runtime_error("sdpa_memeff: the call has more than 2^30 tiles of rows");
  const int slots = static_cast<int>(work.slots);

  // Samples that share a bias run side by side, but no more than fill the GPU once: their K and V must stay cached too.
  const int64_t samples =
      work.order.batch_inner ? std::min<int>(work.order.batch, std::max(work.resident_blocks / work.tiles, 2)) : 1;
  const int64_t group = samples * work.together;
  const auto groups_in = [&](double mib) {
    return static_cast<int64_t>(mib * (1 << 20)) / (samples * work.shared_bytes);
  };
  const int64_t groups =
      std::max(work.uneven ? groups_in(tuning.section_mib) : 1, ceil_div<int64_t>(work.fewest_slots, group));
  const int section = static_cast<int>(std::min(work.slots, groups * group));

  // More than a round of items keeps the other blocks busy beside the longest. Long slots repay a third round, as far
  // as the cache holds it.
  int64_t to_even_out = ceil_div(3 * work.resident_blocks / 2, work.tiles);
  if (work.tiles >= tuning.long_slot_tiles) {
    to_even_out = clamp(groups_in(tuning.last_section_mib) * group, to_even_out, 2 * to_even_out);
  }
  const int at_the_end = static_cast<int>(clamp<int64_t>(work.uneven ? to_even_out : 1, section, slots));

  // Over many rounds, blocks with equal items drift apart, and neighbouring items no longer meet in the cache. They
  // share inputs, and with the heads inside the rows also sectors of memory, which are slow to write in parts.
  const int blocks = static_cast<int>(std::min<int64_t>(items, work.resident_blocks));
  const bool is_long = 1. * items / blocks * work.visits >= tuning.contended_visits;
  return {.tiles = ranks,
          .slots = slots,
          .section = section,
          .last_section = at_the_end + (slots - at_the_end) % section,
          .blocks = blocks,
          .dynamic =
              ((work.uneven || is_long) && items > blocks) || (work.drifts && items / blocks >= tuning.drift_rounds)};
}

}  // namespace sdpa_memeff::plan
