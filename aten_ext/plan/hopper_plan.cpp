#include "plan/hopper_plan.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>
#include <stdexcept>

namespace sdpa_memeff::plan {
namespace {

// The H100's L2 holds 50 MB, but keeps a copy in each half of the chip, and other tensors pass through it too.
constexpr int64_t kSectionBytes = 12 << 20;

// Costs are in units of one score times one channel. Softmax takes about as long as this many channels, and a further
// item in a block as long as this many keys.
constexpr double kSoftmaxChannels = 96;
constexpr double kItemKeys = 256;

// With so few rows to a key, an fp32 call is bound by memory, and splitting K and V beforehand would quadruple that.
constexpr int kFewestFp32Rows = 33;

bool can_run(Scores scores, const Problem& problem) {
  if ((scores == Scores::fp32) != (problem.dtype == DType::f32)) return false;
  if (scores == Scores::fp32 && int64_t{problem.queries} * problem.group() < kFewestFp32Rows) return false;
  if (scores == Scores::plain) return !problem.bias && problem.scale >= 1e-20f;
  return !problem.bias || (problem.bias.dtype == problem.dtype && problem.bias.has_aligned_rows());
}

double cost_of_score(Scores scores, int channels) {
  return channels + kSoftmaxChannels * (scores == Scores::biased ? 1.5 : 1);
}

bool may_skip_tiles(const Problem& problem) { return problem.mask || problem.band.bounded() || problem.packing; }

// The summary's launches pay only when there are tiles to skip and the call is long enough to hide them.
bool worth_summarizing_bias(const Problem& problem, int query_tile, int key_tile, const cuda::Device& device) {
  constexpr double kScoresPerMultiprocessor = 1 << 19;  // Some 80 microseconds of a 16-bit forward pass.
  const double scores =
      1. * problem.batch * problem.heads * round_up(problem.queries, query_tile) * round_up(problem.keys, key_tile);
  const double work = scores * (problem.dtype == DType::f32 ? 3 : 1) * std::max(problem.head_dim / 64., 1.);
  return problem.bias && problem.keys > 2 * key_tile && work >= kScoresPerMultiprocessor * device.multiprocessors;
}

// How many keys a tile of `rows` queries visits, on average. A mask is taken to be causal.
int keys_visited(const Problem& problem, int rows) {
  const Band& band = problem.band;
  if (!band.bounded() && !problem.mask) return problem.keys;
  return static_cast<int>(
      std::min({1. * problem.keys, 0.5 * problem.keys + rows, 1. * band.before + band.after + 2 * rows}));
}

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

StreamOrder order_streams(const Problem& problem, int heads) {
  const ScoreView& bias = problem.bias;
  return {problem.batch, heads, bias && bias.batch_stride == 0 && bias.head_stride != 0 && bias.query_stride != 0};
}

struct Workload {
  int tiles;
  int64_t streams;
  int slots;             // Blocks that the GPU runs at once.
  int64_t together;      // Neighbouring streams that read the same data.
  int64_t shared_bytes;  // What every tile of such a group reads.
  bool uneven;
  int fewest_streams = 1;  // In a section.
};

Schedule make_schedule(const Workload& work) {
  const int64_t items = work.tiles * work.streams;
  if (items > INT32_MAX / 2) throw std::runtime_error("sdpa_memeff: the call has more than 2^30 tiles of rows");
  const int64_t groups = work.uneven ? std::max<int64_t>(kSectionBytes / work.shared_bytes, 1) : 1;
  const int streams = static_cast<int>(work.streams);
  const int section =
      static_cast<int>(std::min<int64_t>(work.streams, std::max<int64_t>(groups * work.together, work.fewest_streams)));
  // More than a round of items keeps the other blocks busy beside the longest. Beyond that, the cache loses more.
  const int at_the_end = clamp(work.uneven ? ceil_div(3 * work.slots / 2, work.tiles) : 1, section, streams);
  return {.tiles = work.tiles,
          .streams = streams,
          .section = section,
          .last_section = at_the_end + (streams - at_the_end) % section,
          .blocks = static_cast<int>(std::min<int64_t>(items, work.slots)),
          .dynamic = work.uneven && items > work.slots};
}

// Samples that share a bias run side by side, but no more than fill the GPU once: their K and V must stay cached too.
int64_t samples_together(const StreamOrder& order, int tiles, int slots) {
  return order.batch_inner ? std::min<int>(order.batch, std::max(slots / tiles, 2)) : 1;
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

int heads_per_item(const Problem& problem, int query_tile) {
  const bool same_for_all_heads = !problem.dropout && !problem.mask.head_stride && !problem.bias.head_stride;
  const bool one_box = problem.query.head_stride != 0;  // TMA cannot repeat a head.
  return same_for_all_heads && one_box ? largest_divisor(problem.group(), query_tile / problem.queries) : 1;
}

// Fitted to measurements on an H100.
double forward_cost(const Problem& problem, const ForwardVariant& variant, int multiprocessors) {
  const int tile = variant.query_tile(), slots = multiprocessors * variant.blocks;
  double items = 1. * problem.batch * problem.heads / heads_per_item(problem, tile) * ceil_div(problem.queries, tile);
  if (items > slots && !may_skip_tiles(problem)) items = std::ceil(items / slots) * slots;  // Equal items go in rounds.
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

int choose_forward_variant(const Problem& problem, const cuda::Device& device) {
  return cheapest(kForwardVariants, [&](const ForwardVariant& variant) -> std::optional<double> {
    if (!can_run(variant.scores, problem) || (problem.head_dim > variant.head_dim && !variant.streamed)) return {};
    return forward_cost(problem, variant, device.multiprocessors);
  });
}

HopperForward plan_forward(const Problem& problem, const cuda::Device& device, int index, bool replay) {
  const ForwardVariant& variant = kForwardVariants[index];
  HopperForward plan{.variant = index, .group = problem.group()};
  plan.heads_per_item = replay ? 1 : heads_per_item(problem, variant.query_tile());
  plan.rows_per_head = plan.heads_per_item > 1 ? problem.queries : variant.query_tile();
  plan.value_slices = replay ? 1 : ceil_div(problem.value_dim, variant.value_dim);
  plan.summarize_bias = !replay && worth_summarizing_bias(problem, variant.query_tile(), variant.key_tile, device);
  plan.order = order_streams(problem, problem.heads / plan.heads_per_item);

  const int tiles = ceil_div(problem.queries, variant.query_tile()), slots = device.multiprocessors * variant.blocks;
  const int64_t streams = int64_t{problem.batch} * plan.order.heads * plan.value_slices;
  const int key_tiles = ceil_div(problem.keys, variant.key_tile);
  const double item_time = kItemKeys / variant.key_tile;
  plan.key_splits = best_splits({.items = streams * tiles,
                                 .tiles = key_tiles,
                                 .item_time = item_time,
                                 .merge_time = 2 * item_time,
                                 .most_splits = replay ? 1 : key_tiles},
                                device.multiprocessors);

  const int64_t heads_together = plan.order.batch_inner ? 1 : problem.group() / plan.heads_per_item;
  const int64_t samples = samples_together(plan.order, tiles, slots);
  const int64_t key_bytes = int64_t{problem.head_dim + problem.value_dim} * (problem.dtype == DType::f32 ? 6 : 2);
  plan.schedule = make_schedule({.tiles = tiles,
                                 .streams = streams * plan.key_splits,
                                 .slots = slots,
                                 .together = samples * heads_together * plan.key_splits * plan.value_slices,
                                 .shared_bytes = samples * problem.keys * key_bytes,
                                 .uneven = !replay && (may_skip_tiles(problem) || plan.summarize_bias)});
  return plan;
}

int choose_backward_variant(const Problem& problem) {
  return cheapest(kBackwardVariants, [&](const BackwardVariant& variant) -> std::optional<double> {
    if (!can_run(variant.scores, problem)) return {};
    if (problem.head_dim > variant.head_dim || problem.value_dim > variant.value_dim) return {};
    const double speed = variant.key_tile == 64 ? 0.7 : 1;  // The wide form passes more through shared memory.
    return 1 / speed * round_up(problem.queries, variant.query_tile) * round_up(problem.keys, variant.key_tile) *
           cost_of_score(variant.scores, 3 * variant.head_dim + 2 * variant.value_dim);
  });
}

BiasGrad classify_bias_grad(const BackwardParams& params, bool deterministic) {
  const Problem& problem = params.problem;
  const ScoreView& grad = params.grad_bias;
  if (!grad) return BiasGrad::none;
  if ((!grad.query_stride && problem.queries > 1) || (!grad.key_stride && problem.keys > 1)) return BiasGrad::left;
  if ((!grad.batch_stride && problem.batch > 1) || (!grad.head_stride && problem.heads > 1)) {
    return deterministic ? BiasGrad::left : BiasGrad::reduced;
  }
  return problem.dtype == DType::f32 || grad.has_aligned_rows() ? BiasGrad::stored : BiasGrad::left;
}

}  // namespace

std::optional<HopperForward> plan_hopper_forward(const Problem& problem, bool trains, const cuda::Device& device) {
  const int variant = choose_forward_variant(problem, device);
  if (variant < 0) return {};
  // The families round fp32 scores differently. Weights that differ from those behind the output would keep a row of
  // dS from summing to 0, and dQ would pick up whatever the keys have in common.
  if (problem.dtype == DType::f32 && trains && choose_backward_variant(problem) < 0) return {};
  return plan_forward(problem, device, variant, false);
}

HopperForward plan_hopper_replay(const Problem& problem, const cuda::Device& device) {
  return plan_forward(problem, device, choose_forward_variant(problem, device), true);
}

std::optional<HopperBackward> plan_hopper_backward(const BackwardParams& params, const cuda::Device& device,
                                                   bool deterministic) {
  const Problem& problem = params.problem;
  const int index = choose_backward_variant(problem);
  if (index < 0) return {};

  const BackwardVariant& variant = kBackwardVariants[index];
  const int tiles = ceil_div(problem.keys, variant.key_tile),
            query_tiles = ceil_div(problem.queries, variant.query_tile);
  HopperBackward plan{.variant = index, .bias_grad = classify_bias_grad(params, deterministic)};
  // Skipped tiles of a stored bias gradient have to be cleared, which costs what skipping them saves.
  plan.summarize_bias = plan.bias_grad != BiasGrad::stored &&
                        worth_summarizing_bias(problem, variant.query_tile, variant.key_tile, device);
  plan.skips_tiles = may_skip_tiles(problem) || plan.summarize_bias;
  plan.direct_dq = tiles == 1 && !plan.skips_tiles;
  plan.ordered_dq = deterministic && params.grad_query && tiles > 1;
  plan.order = order_streams(problem, problem.key_heads);

  const int slots = device.multiprocessors;
  const int64_t streams = int64_t{problem.batch} * problem.key_heads;
  const int visits = static_cast<int>(std::min<int64_t>(int64_t{query_tiles} * problem.group(), INT32_MAX / 2));
  const double item_time = kItemKeys / variant.query_tile;
  Splittable work{.items = streams * tiles,
                  .tiles = visits,
                  .item_time = item_time,
                  .merge_time = item_time,
                  .most_splits = visits};
  int splits = best_splits(work, slots);
  if (problem.mask || problem.band.bounded()) {
    // Taken to be causal. Grouped heads make the longest item longer still, and their small dK and dV split cheaply.
    work.evenness = 1 - 0.5 * std::min(problem.queries, problem.keys) / std::max(problem.queries, problem.keys);
    work.most_splits = problem.group();
    splits = std::max(splits, best_splits(work, slots));
  }
  plan.head_splits = largest_divisor(problem.group(), splits);
  plan.query_splits = std::min(splits / plan.head_splits, query_tiles);
  plan.heads_per_item = problem.group() / plan.head_splits;

  // A query's Q and dO, and its fp32 row of dQ, which is read and written.
  const int64_t query_bytes = int64_t{problem.head_dim + problem.value_dim} * (problem.dtype == DType::f32 ? 6 : 2) +
                              int64_t{4} * problem.head_dim;
  const int64_t samples = samples_together(plan.order, tiles, slots);
  // Passing a tile of an ordered dQ on takes more than a visit, so a stream's items should start at least so far apart.
  constexpr double kVisitsApart = 1.5;
  const int interleaved =
      plan.ordered_dq ? static_cast<int>(std::ceil(kVisitsApart * slots * plan.splits() / visits)) : 1;
  plan.schedule = make_schedule({.tiles = tiles,
                                 .streams = streams * plan.splits(),
                                 .slots = slots,
                                 .together = samples * plan.splits(),
                                 .shared_bytes = samples * problem.queries * query_bytes,
                                 .uneven = plan.skips_tiles,
                                 .fewest_streams = interleaved});
  // A block may only wait for items that some running block has already drawn.
  plan.schedule.dynamic |= plan.ordered_dq;
  return plan;
}

}  // namespace sdpa_memeff::plan
