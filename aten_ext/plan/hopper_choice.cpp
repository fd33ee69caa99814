#include "plan/hopper_choice.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>

#include "plan/hopper_variants.h"
#include "plan/sharing_out.h"

namespace sdpa_memeff::plan {
namespace {

// Costs are in units of one score times one channel. Softmax takes about as long as this many channels.
constexpr double kSoftmaxChannels = 96;
constexpr double kLastResort = 1e100;

bool can_run(Scores scores, const Problem& problem) {
  if ((scores == Scores::fp32) != (problem.dtype == DType::f32)) return false;
  if (scores == Scores::plain) return !problem.bias && problem.scale >= 1e-20f;
  return !problem.bias || (problem.bias.dtype == problem.dtype && problem.bias.has_aligned_rows());
}

double cost_of_score(Scores scores, int channels) {
  return channels + kSoftmaxChannels * (scores == Scores::biased ? 1.5 : 1);
}

// The items that would take as long as these, if they left none of so many places idle. Equal items go in rounds, and
// few are split.
double with_idle_places(double items, int places, bool equal) {
  if (items <= places) return places / std::floor(places / items);
  return equal ? std::ceil(items / places) * places : items;
}

// Fitted to measurements on an H100.
double forward_cost(const Problem& problem, const ForwardVariant& variant, int multiprocessors) {
  const int tile = variant.query_tile();
  const double count =
      1. * problem.batch * problem.heads / heads_per_item(problem, tile) * ceil_div(problem.queries, tile);
  // A block that has a multiprocessor to itself gains about half of what the absent ones would have used.
  const auto filling = [&](int places) { return with_idle_places(count, places, !may_skip_tiles(problem)); };
  const double items = (filling(multiprocessors) + filling(multiprocessors * variant.blocks)) / 2;
  // Memory sets the time of a lone tile that is shorter than this.
  const int rows = problem.queries <= tile ? larger(tile, 128) : tile;
  // The warpgroups of one block start and finish an item together, while separate blocks cover for each other.
  const int keys = round_up(keys_visited(problem, tile), variant.key_tile) + 96 + 56 * variant.warpgroups;
  // Dropout keeps the schedulers busy with few warps, so more do not help.
  const double speed = problem.dropout ? std::min(variant.speed, 1.1f) : variant.speed;
  const int channels = round_up(problem.head_dim, variant.head_dim) + variant.value_dim;
  return items * rows * keys * ceil_div(problem.value_dim, variant.value_dim) *
         cost_of_score(variant.scores, channels) / speed;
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
  const Band& band = problem.band;
  if (!band.bounded() && !problem.mask) return problem.keys;
  return static_cast<int>(
      std::min({1. * problem.keys, 0.5 * problem.keys + rows, 1. * band.before + band.after + 2 * rows}));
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
    if (backward >= 0 && variant.streamed != kBackwardVariants[backward].streamed()) return {};
    return forward_cost(problem, variant, device.multiprocessors);
  });
}

int choose_backward_variant(const Problem& problem) {
  return cheapest(kBackwardVariants, [&](const BackwardVariant& variant) -> std::optional<double> {
    if (!can_run(variant.scores, problem)) return {};
    if (variant.streamed()) return kLastResort;
    if (problem.head_dim > variant.head_dim || problem.value_dim > variant.value_dim) return {};
    const double speed = variant.key_tile == 64 ? 0.7 : 1;  // The wide form passes more through shared memory.
    return 1 / speed * round_up(problem.queries, variant.query_tile) * round_up(problem.keys, variant.key_tile) *
           cost_of_score(variant.scores, 3 * variant.head_dim + 2 * variant.value_dim);
  });
}

}  // namespace sdpa_memeff::plan
