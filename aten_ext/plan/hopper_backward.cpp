// Plans the Hopper backward kernel.
#include <algorithm>

#include "plan/planners.h"

namespace sdpa_memeff::plan {
namespace {

// In units of one score times one channel.
double backward_cost(const Problem& problem, const BackwardVariant& variant, const Tuning& tuning) {
  const bool general = (variant.features | kAnyBias) == kBiased;
  const double softmax = general ? tuning.biased_softmax_channels : tuning.softmax_channels;
  return (variant.key_tile == 64 ? tuning.wide_form_cost : 1) * round_up(problem.queries, variant.query_tile) *
         round_up(problem.keys, variant.key_tile) * (3 * variant.head_dim + 2 * variant.value_dim + softmax);
}

// The work before it is split: an item is a tile of keys, which visits the tiles of queries of all its heads.
struct Items {
  int64_t slots;
  int key_tiles;
  int visits;
};

int choose_splits(const Problem& problem, const BackwardVariant& variant, const Items& items, const Target& target) {
  if (problem.has_open_end()) return 1;  // Partial sums have room for problem.keys alone.
  const double item_time = target.tuning->item_rows / variant.query_tile;
  Splittable work{.items = items.slots * items.key_tiles,
                  .tiles = items.visits,
                  .item_time = item_time,
                  .merge_time = item_time,
                  .most_splits = items.visits};
  const int splits = best_splits(work, target);
  if (!problem.mask && !problem.ranges && !problem.band.bounded()) return splits;
  // Taken to be causal. Grouped heads make the longest item longer still, and their small dK and dV split cheaply.
  work.evenness = 1 - 0.5 * std::min(problem.queries, problem.keys) / std::max(problem.queries, problem.keys);
  work.most_splits = problem.group();
  return std::max(splits, best_splits(work, target));
}

// A block's own sum spares the passes that clear and convert a shared one. That counts beside short slots, as long as
// they divide evenly among the blocks, and the sums stay in the cache.
bool repays_block_sum(const Problem& problem, const HopperBackward& plan, const Items& items, const Target& target) {
  const Tuning& tuning = *target.tuning;
  const double kib = plan.bias_grad == BiasGradMode::stored ? tuning.block_sum_kib_beside_bias : tuning.block_sum_kib;
  if (plan.splits() > 1 || problem.keys > tuning.block_sum_keys || 4 * plan.block_sum_floats > 1024 * kib) return false;
  const double rounds = 1. * items.slots / target.device.multiprocessors;
  const double idle = plan.skips_tiles ? tuning.uneven_idle_rounds : std::ceil(rounds) - rounds;
  return idle <= tuning.block_sum_idle_share * rounds;
}

bool is_single_round(const HopperBackward& plan, const Items& items, const Target& target) {
  return items.slots * plan.splits() * items.key_tiles <= target.device.multiprocessors;
}

// Fusing spares the same passes, at a small price for each visit. So a tile of queries should have few visitors, and
// an item enough visits to keep them apart.
bool repays_fusing(const Problem& problem, const HopperBackward& plan, const Items& items, const Target& target) {
  const Tuning& tuning = *target.tuning;
  const BackwardVariant& variant = kBackwardVariants[plan.variant];
  if (!variant.can_fuse_dq() || plan.most_key_tiles >= 1 << 16) return false;  // A semaphore counts in 16 bits.

  const bool long_visits = variant.head_dim > 64;
  const int visitors = ceil_div(keys_visited(problem, variant.query_tile), variant.key_tile);
  if (visitors > (long_visits ? tuning.visitors_per_long_visit : 1) * (items.visits / plan.splits())) return false;

  const bool price_shows = is_single_round(plan, items, target) || (variant.features != kPlain && !long_visits);
  if (price_shows) return visitors <= tuning.fused_visitors_exposed;
  return visitors <= (variant.head_dim < 128 ? tuning.fused_visitors : tuning.fused_visitors_wide);
}

DqMode choose_dq(const BackwardParams& params, const HopperBackward& plan, const Items& items, const Target& target) {
  const Problem& problem = params.problem;
  if (!params.grad_query) return DqMode::none;
  if (plan.most_key_tiles == 1) return DqMode::direct;
  if (kBackwardVariants[plan.variant].bulk_dq && repays_block_sum(problem, plan, items, target))
    return DqMode::block_sum;
  if (repays_fusing(problem, plan, items, target)) return target.deterministic ? DqMode::fused_ordered : DqMode::fused;
  return target.deterministic ? DqMode::reduce_ordered : DqMode::reduce;
}

Listing list_key_tiles(const Problem& problem, const HopperBackward& plan) {
  const bool takes_all = plan.dq == DqMode::block_sum;
  // Ranges are sorted tile by tile, which would upset an ordered dQ, and sequences as wholes.
  if (!problem.varlen && (!problem.ranges || is_ordered(plan.dq) || takes_all)) return {};
  return list_tiles(problem, Listing::Of::key_tiles, takes_all ? kMaxLength : kBackwardVariants[plan.variant].key_tile);
}

Schedule schedule_backward(const Problem& problem, const HopperBackward& plan, const Items& items,
                           const Target& target) {
  const int blocks = target.device.multiprocessors;
  // A query's Q and dO, and its fp32 row of dQ, which is read and written.
  const int64_t query_bytes = int64_t{problem.head_dim + problem.value_dim} * (problem.dtype == DType::f32 ? 6 : 2) +
                              int64_t{4} * problem.head_dim;
  // Passing a tile of an ordered dQ on takes more than a visit, so a slot's items should start some way apart.
  const double mean_visits = (plan.skips_tiles ? 0.5 : 1.) * items.visits / plan.splits();
  const double interleaved = std::ceil(target.tuning->ordered_visits_apart * blocks / mean_visits);
  Schedule schedule = make_schedule({.order = plan.order,
                                     .listing = plan.listing,
                                     .tiles = plan.dq == DqMode::block_sum ? 1 : items.key_tiles,
                                     .visits = items.visits / plan.splits(),
                                     .slots = items.slots / problem.batch * plan.order.batch * plan.splits(),
                                     .resident_blocks = blocks,
                                     .together = plan.splits() * plan.slices,
                                     .shared_bytes = problem.queries * query_bytes,
                                     .uneven = plan.skips_tiles,
                                     .drifts = problem.dtype != DType::f32,
                                     .fewest_slots = is_ordered(plan.dq) ? static_cast<int>(interleaved) : 1},
                                    *target.tuning);
  // A block may only wait for items that some running block has already taken.
  schedule.dynamic |= is_ordered(plan.dq);
  // Those waits make equal items uneven.
  schedule.dynamic |= is_fused(plan.dq) && !is_single_round(plan, items, target);
  return schedule;
}

}  // namespace

std::optional<int> choose_backward_variant(const Problem& problem, const Target& target) {
  return choose_variant(Kernel::hopper_backward, kBackwardVariants, problem, target,
                        [&](int row) -> std::optional<double> {
                          const BackwardVariant& variant = kBackwardVariants[row];
                          if (variant.chunked()) return std::numeric_limits<double>::max();
                          if (problem.head_dim > variant.head_dim || problem.value_dim > variant.value_dim) return {};
                          return backward_cost(problem, variant, *target.tuning);
                        });
}

std::optional<HopperBackward> plan_hopper_backward(const BackwardParams& params, const Target& target) {
  const Problem& problem = params.problem;
  const std::optional<int> row = choose_backward_variant(problem, target);
  if (!row) return {};
  const BackwardVariant& variant = kBackwardVariants[*row];
  const Tuning& tuning = *target.tuning;

  HopperBackward plan{.variant = *row,
                      .common = variant.has_common_form() && is_common(problem),
                      .lean = variant.has_lean_form() && !(features_of(problem) & kNotLean),
                      .arithmetic = hopper_arithmetic(problem, /*trains=*/true, target),
                      .bias_grad = choose_bias_grad(params, target.deterministic),
                      .most_key_tiles = ceil_div(problem.most_keys(), variant.key_tile)};
  if (variant.chunked()) plan.slices = ceil_div(larger(problem.head_dim, problem.value_dim), variant.head_dim);
  // Skipped tiles of a stored bias gradient have to be cleared, which costs what skipping them saves.
  plan.bias_summary = {
      plan.bias_grad != BiasGradMode::stored &&
          repays_bias_summary(problem, variant.query_tile, variant.key_tile, tuning.backward_effort, target),
      static_cast<float>(tuning.backward_scores_per_row)};
  plan.skips_tiles = may_skip_tiles(problem) || plan.bias_summary.wanted;

  const int query_tiles = ceil_div(problem.queries, variant.query_tile);
  const Items items{
      .slots = int64_t{problem.batch} * problem.key_heads * plan.slices,
      .key_tiles = ceil_div(problem.keys, variant.key_tile),
      .visits = static_cast<int>(std::min<int64_t>(int64_t{query_tiles} * problem.group(), INT32_MAX / 2))};
  const int splits = choose_splits(problem, variant, items, target);
  plan.head_splits = largest_divisor(problem.group(), splits);
  plan.query_splits = std::min(splits / plan.head_splits, query_tiles);
  plan.heads_per_item = problem.group() / plan.head_splits;

  plan.block_sum_floats = int64_t{items.visits} * variant.query_tile * variant.dq_channels();
  plan.dq = choose_dq(params, plan, items, target);
  plan.stagger = plan.dq == DqMode::fused ? clamp(items.visits / plan.splits() / items.key_tiles, 1, 2) : 0;
  plan.aligns_windows = problem.band.before < problem.keys && is_shared(plan.dq) && plan.query_splits == 1;
  plan.period = plan.aligns_windows ? INT32_MAX / 2 : std::max(plan.stagger * items.key_tiles, 1);
  plan.listing = list_key_tiles(problem, plan);
  plan.order = order_slots(problem, problem.key_heads, plan.listing);
  plan.schedule = schedule_backward(problem, plan, items, target);
  return plan;
}

}  // namespace sdpa_memeff::plan
