#include "plan/hopper_choice.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "plan/hopper_variants.h"
#include "plan/sharing_out.h"

namespace sdpa_memeff::plan {
namespace {

bool can_run(Scores scores, const Problem& problem) {
  if ((scores == Scores::fp32) != (problem.dtype == DType::f32)) return false;
  if (scores == Scores::plain) return !problem.bias && problem.score.is_plain();
  return !problem.bias || (problem.bias.dtype == problem.dtype && problem.bias.has_aligned_rows());
}

// The most keys that a tile of `rows` queries visits.
int keys_reached(const Problem& problem, int rows) {
  return static_cast<int>(std::min(1. * problem.keys, 1. * problem.band.before + problem.band.after + 2 * rows));
}

// A streamed tile takes a step for each chunk of K and V, and its softmax takes about as long as three.
double streamed_steps(int head_dim, int value_dim) { return 3 + ceil_div(head_dim, 64) + ceil_div(value_dim, 64); }

// In microseconds, apart from what all variants have in common. The constants were fitted together with the paces.
double forward_time(const Problem& problem, const ForwardVariant& variant, int multiprocessors) {
  constexpr double kDropout = 0.9 / (128 * 128), kMerge = 6;
  constexpr double kLeftUnused = 0.4;  // Of an absent block's share of a multiprocessor.

  const int rows = variant.query_tile();
  const double width =
      variant.streamed
          ? streamed_steps(problem.head_dim, smaller(problem.value_dim, variant.value_dim)) / streamed_steps(256, 256)
          : 1;
  const double tile_time =
      variant.pace.tile * width + (problem.dropout ? kDropout * rows * variant.key_tile * variant.blocks : 0);
  const double items = 1. * problem.batch * problem.heads / heads_per_item(problem, rows) *
                       ceil_div(problem.queries, rows) * ceil_div(problem.value_dim, variant.value_dim);
  const int usual_tiles = ceil_div(keys_visited(problem, rows), variant.key_tile);
  const int most_tiles = ceil_div(keys_reached(problem, rows), variant.key_tile);

  // For a multiprocessor to get through so many equal items.
  const auto time_of = [&](double count, int tiles) {
    const double absent = std::ceil(count / variant.blocks) * variant.blocks - count;
    return (count + kLeftUnused * absent) / variant.blocks * (variant.pace.item + tiles * tile_time);
  };
  const auto time_with = [&](int splits) {
    const double share = items * splits / multiprocessors;
    const int usual = ceil_div(usual_tiles, splits), most = ceil_div(most_tiles, splits);
    if (!may_skip_tiles(problem) || problem.queries <= rows) return time_of(std::ceil(share), usual);
    // Uneven items leave no multiprocessor idle, unless the longest outlasts all the others.
    return std::max(share / variant.blocks * time_of(variant.blocks, usual),
                    time_of(std::min<double>(std::ceil(share), variant.blocks), most));
  };
  const int splits = static_cast<int>(std::min<double>(multiprocessors / items, most_tiles));
  return splits > 1 ? std::min(time_with(1), time_with(splits) + kMerge) : time_with(1);
}

// In units of one score times one channel.
double backward_cost(const Problem& problem, const BackwardVariant& variant) {
  constexpr double kSoftmaxChannels = 96;
  const double softmax = kSoftmaxChannels * (variant.scores == Scores::biased ? 1.5 : 1);
  const double speed = variant.key_tile == 64 ? 0.7 : 1;  // The wide form passes more through shared memory.
  return 1 / speed * round_up(problem.queries, variant.query_tile) * round_up(problem.keys, variant.key_tile) *
         (3 * variant.head_dim + 2 * variant.value_dim + softmax);
}

// The index of the cheapest variant, or -1. `cost` is empty for one that cannot run the call.
template <class Variant, size_t kCount, class Cost>
int cheapest(const Variant (&variants)[kCount], Cost cost) {
  int best = -1;
  double lowest = std::numeric_limits<double>::max();
  for (size_t index = 0; index < kCount; ++index) {
    if (const std::optional<double> value = cost(variants[index]); value && *value < lowest) {
      best = static_cast<int>(index), lowest = *value;
    }
  }
  return best;
}

}  // namespace

int keys_visited(const Problem& problem, int rows) {
  if (!problem.band.bounded() && !problem.mask) return problem.keys;
  return smaller(keys_reached(problem, rows), problem.keys / 2 + rows);
}

int heads_per_item(const Problem& problem, int query_tile) {
  const bool same_for_all_heads = !problem.dropout && !problem.mask.head_stride && !problem.bias.head_stride;
  const bool one_box = problem.query.head_stride != 0;  // TMA cannot repeat a head.
  return same_for_all_heads && one_box ? largest_divisor(problem.group(), query_tile / problem.queries) : 1;
}

int choose_forward_variant(const Problem& problem, bool trains, const cuda::Device& device) {
  // Streaming rounds fp32 scores differently. Weights that differ from those behind the output would keep a row of dS
  // from summing to 0, and dQ would pick up whatever the keys have in common.
  const int backward = trains && problem.dtype == DType::f32 ? choose_backward_variant(problem) : -1;
  return cheapest(kForwardVariants, [&](const ForwardVariant& variant) -> std::optional<double> {
    if (!can_run(variant.scores, problem) || (problem.head_dim > variant.head_dim && !variant.streamed)) return {};
    if (variant.streamed && larger(problem.head_dim, problem.value_dim) <= 128) return {};  // It never gains there.
    if (backward >= 0 && variant.streamed != kBackwardVariants[backward].streamed()) return {};
    return forward_time(problem, variant, device.multiprocessors);
  });
}

int choose_backward_variant(const Problem& problem) {
  return cheapest(kBackwardVariants, [&](const BackwardVariant& variant) -> std::optional<double> {
    if (!can_run(variant.scores, problem)) return {};
    constexpr double kLastResort = 1e100;
    if (variant.streamed()) return kLastResort;
    if (problem.head_dim > variant.head_dim || problem.value_dim > variant.value_dim) return {};
    return backward_cost(problem, variant);
  });
}

}  // namespace sdpa_memeff::plan
