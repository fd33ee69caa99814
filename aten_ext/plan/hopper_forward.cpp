// Plans the Hopper forward kernel.
#include <algorithm>
#include <numeric>

#include "plan/planners.h"

namespace sdpa_memeff::plan {
namespace {

static_assert(std::size(kForwardVariants) == std::size(kTuningH100.forward_costs), "each forward variant has a cost");

// How many of the heads that share K and V can put their queries into one tile.
int heads_per_item(const Problem& problem, int query_tile) {
  const bool same_for_all_heads = !problem.dropout && !problem.mask.head_stride && !problem.bias.head_stride;
  const bool one_box = problem.query.head_stride != 0;  // TMA cannot repeat a head.
  return same_for_all_heads && one_box ? largest_divisor(problem.group(), query_tile / problem.queries) : 1;
}

// In microseconds, apart from what all variants have in common.
double forward_time(const Problem& whole, int row, const Target& target) {
  const Problem problem = typical(whole);
  const Tuning& tuning = *target.tuning;
  const ForwardVariant& variant = kForwardVariants[row];
  const Tuning::Cost& cost = tuning.forward_costs[row];
  const int rows = variant.query_tile(), multiprocessors = target.device.multiprocessors;

  const auto steps = [&](int head_dim, int value_dim) {
    return tuning.softmax_chunks + ceil_div(head_dim, 64) + ceil_div(value_dim, 64);
  };
  const double width =
      variant.chunked ? steps(problem.head_dim, smaller(problem.value_dim, variant.value_dim)) / steps(256, 256) : 1;
  const double dropout =
      problem.dropout ? tuning.dropout_us / (128 * 128) * rows * variant.key_tile * variant.blocks : 0;
  const double tile_time = cost.tile_us * width + dropout;
  const double items = 1. * problem.batch * problem.heads / heads_per_item(whole, rows) *
                       ceil_div(problem.queries, rows) * ceil_div(problem.value_dim, variant.value_dim);
  const int usual_tiles = ceil_div(keys_visited(problem, rows), variant.key_tile);
  const int most_tiles = ceil_div(keys_reached(problem, rows), variant.key_tile);

  // For a multiprocessor to get through so many equal items.
  const auto time_of = [&](double count, int tiles) {
    const double absent = std::ceil(count / variant.blocks) * variant.blocks - count;
    return (count + tuning.absent_block_share * absent) / variant.blocks * (cost.item_us + tiles * tile_time);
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
  return splits > 1 && !problem.batch_invariant ? std::min(time_with(1), time_with(splits) + tuning.merge_us)
                                                : time_with(1);
}

// As in DeepSeek's latent heads.
bool values_lie_in_keys(const Problem& problem) {
  const RowView &key = problem.key, &value = problem.value;
  // A dimension of size 1 has an arbitrary stride.
  const bool one_sample = problem.batch == 1 && !problem.pages;
  return value.data == key.data && problem.value_dim <= problem.head_dim && value.row_stride == key.row_stride &&
         (problem.key_heads == 1 || value.head_stride == key.head_stride) &&
         (one_sample || value.batch_stride == key.batch_stride);
}

// Variants that agree on their tile of keys give a row the same bits, whatever else they differ in.
bool is_batch_invariant(const Problem& problem, const ForwardVariant& variant) {
  return !variant.chunked && variant.key_tile == (larger(problem.head_dim, problem.value_dim) <= 128 ? 128 : 64);
}

std::optional<int> choose_forward_variant(const Problem& problem, bool trains, const Target& target) {
  // Chunks round fp32 scores differently, and both passes must round alike.
  const auto backward = trains && problem.dtype == DType::f32 ? choose_backward_variant(problem, target) : std::nullopt;
  return choose_variant(Kernel::hopper_forward, kForwardVariants, problem, target,
                        [&](int row) -> std::optional<double> {
                          const ForwardVariant& variant = kForwardVariants[row];
                          if (problem.head_dim > variant.head_dim && !variant.chunked) return {};
                          if (variant.latent && (!values_lie_in_keys(problem) || problem.value_dim > variant.value_dim))
                            return {};
                          if (problem.batch_invariant && !is_batch_invariant(problem, variant)) return {};
                          if (backward && variant.chunked != kBackwardVariants[*backward].chunked()) return {};
                          const bool needless = variant.chunked && larger(problem.head_dim, problem.value_dim) <= 128;
                          return needless ? std::numeric_limits<double>::max() : forward_time(problem, row, target);
                        });
}

// A box must lie within a page and within a tile, and start where the swizzle does.
int choose_page_box(const Pages& pages, int key_tile) {
  const int rows = pages.width == 1 ? key_tile : std::gcd<int, int>(pages.size, key_tile);
  return pages && rows % 8 == 0 ? rows : 0;
}

// Gives each head's tiles to one block each, and no more.
HopperForward plan_simply(const Problem& problem, int row, bool trains, const Target& target) {
  const int query_tile = kForwardVariants[row].query_tile();
  const Listing listing = problem.varlen || problem.pages || problem.ranges
                              ? list_tiles(problem, Listing::Of::query_tiles, query_tile)
                              : Listing{};
  return {.variant = row,
          .common = kForwardVariants[row].has_common_form() && is_common(problem),
          .arithmetic = hopper_arithmetic(problem, trains, target),
          .heads_per_item = 1,
          .rows_per_head = query_tile,
          .group = problem.group(),
          .page_box = choose_page_box(problem.pages, kForwardVariants[row].key_tile),
          .listing = listing,
          .order = order_slots(problem, problem.heads, listing)};
}

void split_keys(const Problem& problem, HopperForward& plan, const Target& target) {
  const ForwardVariant& variant = kForwardVariants[plan.variant];
  const Tuning& tuning = *target.tuning;
  const int key_tiles = ceil_div(problem.keys, variant.key_tile),
            query_tiles = ceil_div(problem.queries, variant.query_tile());
  const int64_t slots = int64_t{plan.order.heads} * plan.value_slices;  // Of one sample.
  const double item_time = tuning.item_rows / variant.key_tile;
  plan.key_splits = best_splits({.items = problem.batch * slots * query_tiles,
                                 .tiles = key_tiles,
                                 .item_time = item_time,
                                 .merge_time = 2 * item_time,
                                 .most_splits = key_tiles},
                                target);

  const double longest_item = tuning.forward_costs[plan.variant].tile_us * ceil_div<int>(key_tiles, plan.key_splits);
  if (problem.queries > kStrip || !has_uneven_keys(problem) || longest_item < tuning.ragged_us) return;
  const double resident = target.device.multiprocessors * variant.blocks;
  plan.key_splits = 1;
  plan.listing = list_splits(problem, tuning.ragged_waves * resident / slots, static_cast<int>(2 * tuning.item_rows));
  plan.order = order_slots(problem, plan.order.heads, plan.listing);
}

Schedule schedule_forward(const Problem& problem, const HopperForward& plan, const Target& target) {
  const ForwardVariant& variant = kForwardVariants[plan.variant];
  const bool whole_pass = plan.epilogue != Epilogue::lse_low;
  const int64_t shares = int64_t{plan.key_splits} * plan.value_slices;
  const int64_t key_bytes = int64_t{problem.head_dim + problem.value_dim} * (problem.dtype == DType::f32 ? 6 : 2);
  return make_schedule({.order = plan.order,
                        .listing = plan.listing,
                        .tiles = ceil_div(problem.queries, variant.query_tile()),
                        .visits = whole_pass ? ceil_div<int>(problem.keys, variant.key_tile) / plan.key_splits : 0,
                        .slots = shares * plan.order.batch * plan.order.heads,
                        .resident_blocks = target.device.multiprocessors * variant.blocks,
                        .together = shares * (plan.order.batch_inner ? 1 : problem.group() / plan.heads_per_item),
                        .shared_bytes = problem.keys * key_bytes,
                        .uneven = whole_pass && (may_skip_tiles(problem) || plan.bias_summary.wanted || plan.listing),
                        .drifts = whole_pass && problem.dtype != DType::f32},
                       *target.tuning);
}

}  // namespace

std::optional<HopperForward> plan_hopper_forward(const Problem& problem, bool trains, const Target& target) {
  const std::optional<int> row = choose_forward_variant(problem, trains, target);
  if (!row) return {};
  const ForwardVariant& variant = kForwardVariants[*row];
  const Tuning& tuning = *target.tuning;

  HopperForward plan = plan_simply(problem, *row, trains, target);
  plan.heads_per_item = heads_per_item(problem, variant.query_tile());
  if (plan.heads_per_item > 1) plan.rows_per_head = problem.queries;
  plan.order.heads = problem.heads / plan.heads_per_item;
  plan.value_slices = ceil_div(problem.value_dim, variant.value_dim);
  plan.bias_summary = {repays_bias_summary(problem, variant.query_tile(), variant.key_tile, /*effort=*/1, target),
                       static_cast<float>(tuning.forward_scores_per_row)};

  if (!problem.batch_invariant) split_keys(problem, plan, target);
  const bool is_split = plan.key_splits > 1 || plan.listing.splits_keys();
  const bool can_stage =
      variant.can_stage_output() && !problem.varlen && plan.heads_per_item == 1 && plan.value_slices == 1;
  plan.epilogue = is_split ? Epilogue::split_k : can_stage ? Epilogue::staged : Epilogue::direct;
  plan.schedule = schedule_forward(problem, plan, target);
  return plan;
}

HopperForward plan_hopper_refine_lse(const Problem& problem, const Target& target) {
  const int row = choose_forward_variant(problem, /*trains=*/true, target).value();
  HopperForward plan = plan_simply(problem, row, /*trains=*/true, target);
  plan.epilogue = Epilogue::lse_low;
  plan.schedule = schedule_forward(problem, plan, target);
  return plan;
}

}  // namespace sdpa_memeff::plan
