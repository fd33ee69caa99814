#include "plan/hopper_plan.h"

#include <algorithm>
#include <cmath>

#include "plan/hopper_choice.h"
#include "plan/sharing_out.h"

namespace sdpa_memeff::plan {
namespace {

// A further item in a block takes about as long as this many keys, or queries.
constexpr double kItemRows = 256;

// A summary takes some 12 microseconds, and reads every tile that it lets a kernel skip. So the pass must be long, and
// do more with a tile than read it. `effort` is the pass's time for a score, in forward passes.
bool worth_summarizing_bias(const Problem& problem, int query_tile, int key_tile, double effort,
                            const cuda::Device& device) {
  constexpr double kFewestScores = 1 << 19;  // For each multiprocessor: some 80 microseconds at an effort of 1.
  const ScoreView& bias = problem.bias;
  if (!bias || problem.keys <= key_tile) return false;
  effort *= (problem.dtype == DType::f32 ? 3 : 1) * std::max(problem.head_dim / 64., 1.);
  if (effort * problem.readers_of(bias) < 1.5 * size_of(bias.dtype)) return false;

  const double scores =
      1. * problem.batch * problem.heads * round_up(problem.queries, query_tile) * round_up(problem.keys, key_tile);
  // A matrix for each head is seldom a mask, so looking must cost next to nothing.
  const double caution = bias.head_stride && bias.query_stride ? 4 : 1;
  return effort * scores >= caution * kFewestScores * device.multiprocessors;
}

StreamOrder order_streams(const Problem& problem, int heads) {
  const ScoreView& bias = problem.bias;
  return {problem.batch, heads, bias && bias.batch_stride == 0 && bias.head_stride != 0 && bias.query_stride != 0};
}

// Samples that share a bias run side by side, but no more than fill the GPU once: their K and V must stay cached too.
int64_t samples_together(const StreamOrder& order, int tiles, int slots) {
  return order.batch_inner ? std::min<int>(order.batch, std::max(slots / tiles, 2)) : 1;
}

// Over many rounds, blocks with equal items drift apart, and neighbouring items no longer meet in the cache. They share
// inputs, and with the heads inside the rows also sectors of memory, which are slow to write in parts.
bool drifts_apart(const Problem& problem, const Schedule& schedule) {
  constexpr int kRounds = 8;
  return problem.dtype != DType::f32 && schedule.items() / schedule.blocks >= kRounds;
}

HopperForward plan_forward(const Problem& problem, const cuda::Device& device, int index, bool replay) {
  const ForwardVariant& variant = kForwardVariants[index];
  HopperForward plan{.variant = index, .group = problem.group()};
  plan.heads_per_item = replay ? 1 : heads_per_item(problem, variant.query_tile());
  plan.rows_per_head = plan.heads_per_item > 1 ? problem.queries : variant.query_tile();
  plan.value_slices = replay ? 1 : ceil_div(problem.value_dim, variant.value_dim);
  plan.summarize_bias =
      !replay && worth_summarizing_bias(problem, variant.query_tile(), variant.key_tile, /*effort=*/1, device);
  plan.order = order_streams(problem, problem.heads / plan.heads_per_item);

  const int tiles = ceil_div(problem.queries, variant.query_tile()), slots = device.multiprocessors * variant.blocks;
  const int64_t streams = int64_t{problem.batch} * plan.order.heads * plan.value_slices;
  const int key_tiles = ceil_div(problem.keys, variant.key_tile);
  const double item_time = kItemRows / variant.key_tile;
  plan.key_splits = best_splits({.items = streams * tiles,
                                 .tiles = key_tiles,
                                 .item_time = item_time,
                                 .merge_time = 2 * item_time,
                                 .most_splits = replay ? 1 : key_tiles},
                                device.multiprocessors);
  plan.stages_output = variant.can_stage_output() && !replay && !problem.packing && plan.heads_per_item == 1 &&
                       plan.key_splits == 1 && plan.value_slices == 1;

  const int64_t heads_together = plan.order.batch_inner ? 1 : problem.group() / plan.heads_per_item;
  const int64_t samples = samples_together(plan.order, tiles, slots);
  const int64_t key_bytes = int64_t{problem.head_dim + problem.value_dim} * (problem.dtype == DType::f32 ? 6 : 2);
  plan.schedule = make_schedule({.tiles = tiles,
                                 .streams = streams * plan.key_splits,
                                 .slots = slots,
                                 .together = samples * heads_together * plan.key_splits * plan.value_slices,
                                 .shared_bytes = samples * problem.keys * key_bytes,
                                 .uneven = !replay && (may_skip_tiles(problem) || plan.summarize_bias)});
  plan.schedule.dynamic |= !replay && drifts_apart(problem, plan.schedule);
  return plan;
}

// A launch costs the host some 4 microseconds, which shows in a call that the GPU finishes sooner than the host queues
// it. But one block takes about as long to cut this many numbers as the whole pass does. Measured on an H100.
bool repays_cutting_in_kernel(const Problem& problem, const HopperForward& plan) {
  constexpr int kMostNumbers = 16 << 10;
  const ForwardVariant& variant = kForwardVariants[plan.variant];
  const int64_t keys = ceil_div<int>(ceil_div(problem.keys, variant.key_tile), plan.key_splits) * variant.key_tile;
  return variant.splits_queries() && plan.schedule.items() == plan.schedule.blocks &&
         keys * (problem.head_dim + problem.value_dim) <= kMostNumbers;
}

// A block that takes all of a stream's keys keeps its own sum for dQ, which spares the passes that clear and convert a
// shared one. That counts beside short streams, as long as they divide evenly and the blocks' sums stay in the cache.
bool repays_whole_streams(const Problem& problem, const HopperBackward& plan, int64_t streams, int slots) {
  constexpr int kMostKeys = 512;
  const int most_sum_bytes = (plan.bias_grad == BiasGrad::stored ? 64 : 96) << 10;  // That gradient crowds the cache.
  if (problem.keys > kMostKeys || 4 * plan.own_sum_floats > most_sum_bytes) return false;
  const double rounds = 1. * streams / slots, idle = plan.skips_tiles ? 0.35 : std::ceil(rounds) - rounds;
  return idle <= 0.25 * rounds;
}

// A relay spares the same passes, at a small price for each visit. So a tile of queries should have few visitors, and
// an item enough visits to keep them apart. Fitted to measurements on an H100.
bool repays_relay(const Problem& problem, const BackwardVariant& variant, int item_visits, bool single_round) {
  const bool hides_the_price = !single_round && (variant.scores == Scores::plain || variant.head_dim > 64);
  const int visitors = ceil_div(keys_visited(problem, variant.query_tile), variant.key_tile);
  const bool kept_apart = ceil_div(visitors, variant.head_dim > 64 ? 4 : 1) <= item_visits;  // Wide visits are long.
  const int most_visitors = !hides_the_price ? 5 : variant.head_dim < 128 ? 20 : 64;
  return variant.can_relay() && kept_apart && visitors <= most_visitors;
}

BiasGrad classify_bias_grad(const BackwardParams& params, bool deterministic) {
  const Problem& problem = params.problem;
  const ScoreView& grad = params.grad_bias;
  if (!grad) return BiasGrad::none;
  if ((!grad.query_stride && problem.queries > 1) || (!grad.key_stride && problem.keys > 1)) return BiasGrad::left;
  if ((!grad.batch_stride && problem.batch > 1) || (!grad.head_stride && problem.heads > 1)) {
    return deterministic ? BiasGrad::left : BiasGrad::reduced;
  }
  // In 16 bits, the kernel stores the very tile that it multiplies by K.
  return problem.dtype == DType::f32 || (grad.has_aligned_rows() && problem.score.is_linear()) ? BiasGrad::stored : BiasGrad::left;
}

}  // namespace

std::optional<HopperForward> plan_hopper_forward(const Problem& problem, bool trains, const cuda::Device& device) {
  const int variant = choose_forward_variant(problem, trains, device);
  if (variant < 0) return {};
  HopperForward plan = plan_forward(problem, device, variant, false);
  plan.cuts_pieces = trains && repays_cutting_in_kernel(problem, plan);
  return plan;
}

HopperForward plan_hopper_replay(const Problem& problem, const cuda::Device& device) {
  return plan_forward(problem, device, choose_forward_variant(problem, /*trains=*/true, device), true);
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
                        worth_summarizing_bias(problem, variant.query_tile, variant.key_tile, /*effort=*/3, device);
  plan.skips_tiles = may_skip_tiles(problem) || plan.summarize_bias;
  plan.order = order_streams(problem, problem.key_heads);

  const int slots = device.multiprocessors;
  plan.slices = variant.streamed() ? ceil_div(larger(problem.head_dim, problem.value_dim), variant.head_dim) : 1;
  const int64_t streams = int64_t{problem.batch} * problem.key_heads * plan.slices;
  const int visits = static_cast<int>(std::min<int64_t>(int64_t{query_tiles} * problem.group(), INT32_MAX / 2));
  const double item_time = kItemRows / variant.query_tile;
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
  if (problem.has_open_end()) splits = 1;  // Partial sums have room for problem.keys alone.
  plan.head_splits = largest_divisor(problem.group(), splits);
  plan.query_splits = std::min(splits / plan.head_splits, query_tiles);
  plan.heads_per_item = problem.group() / plan.head_splits;
  plan.own_sum_floats = int64_t{visits} * variant.query_tile * variant.dq_channels();
  plan.most_key_tiles = ceil_div(problem.most_keys(), variant.key_tile);
  plan.owns_streams = params.grad_query && variant.bulk_dq && plan.most_key_tiles > 1 && plan.splits() == 1 &&
                      repays_whole_streams(problem, plan, streams, slots);
  const int scheduled_tiles = plan.owns_streams ? 1 : tiles;
  plan.direct_dq = plan.owns_streams || plan.most_key_tiles == 1;
  plan.ordered_dq = deterministic && params.grad_query && !plan.direct_dq;
  const int item_visits = visits / plan.splits();
  const bool single_round = streams * plan.splits() * tiles <= slots;
  const bool fits_tally = plan.most_key_tiles < 1 << 16;
  plan.relays_dq =
      params.grad_query && !plan.direct_dq && fits_tally && repays_relay(problem, variant, item_visits, single_round);
  plan.stagger = plan.draws_tickets() ? clamp(item_visits / tiles, 1, 2) : 0;
  plan.lap = std::max(plan.stagger * tiles, 1);

  // A query's Q and dO, and its fp32 row of dQ, which is read and written.
  const int64_t query_bytes = int64_t{problem.head_dim + problem.value_dim} * (problem.dtype == DType::f32 ? 6 : 2) +
                              int64_t{4} * problem.head_dim;
  const int64_t samples = samples_together(plan.order, scheduled_tiles, slots);
  // Passing a tile of an ordered dQ on takes more than a visit, so a stream's items should start at least so far apart.
  constexpr double kVisitsApart = 1.5;
  const int interleaved =
      plan.ordered_dq ? static_cast<int>(std::ceil(kVisitsApart * slots * plan.splits() / visits)) : 1;
  plan.schedule = make_schedule({.tiles = scheduled_tiles,
                                 .streams = streams * plan.splits(),
                                 .slots = slots,
                                 .together = samples * plan.splits() * plan.slices,
                                 .shared_bytes = samples * problem.queries * query_bytes,
                                 .uneven = plan.skips_tiles,
                                 .fewest_streams = interleaved});
  // A block may only wait for items that some running block has already drawn.
  plan.schedule.dynamic |= plan.ordered_dq;
  // The waits of a relay make equal items uneven.
  plan.schedule.dynamic |= plan.relays_dq && !single_round;
  plan.schedule.dynamic |= drifts_apart(problem, plan.schedule);
  return plan;
}

}  // namespace sdpa_memeff::plan
