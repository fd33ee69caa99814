#include "plan/strip_plan.h"

#include <cmath>
#include <span>

namespace sdpa_memeff::portable {
namespace {

constexpr int kShortLength = 4 * kStrip;

std::optional<int> find_variant(std::span<const StripVariant> variants, const Problem& problem) {
  for (int index = 0; const StripVariant& variant : variants) {
    if (variant.bytes == size_of(problem.dtype) && larger(problem.head_dim, problem.value_dim) <= variant.width) {
      return index;
    }
    ++index;
  }
  return {};
}

bool is_short(const Problem& problem) { return problem.queries <= kShortLength && problem.keys <= kShortLength; }

// Dropout draws for 16 rows of one head at a time.
HeadPacking pack_strip(const Problem& problem) {
  if (problem.dropout || problem.queries > kStrip / 2) return HeadPacking::none(kStrip);
  const int shift = ceil_log2(problem.queries);
  return {smaller(problem.group(), kStrip >> shift), shift};
}

Grid grid_of_strips(const Problem& problem) {
  return {.tiles = ceil_div(problem.queries, kStrip),
          .heads = problem.key_heads * ceil_div(problem.group(), pack_strip(problem).heads),
          .batch = problem.batch};
}

// The strips that read the same K and V.
int64_t count_readers(const Problem& problem) {
  const Grid grid = grid_of_strips(problem);
  return int64_t{grid.tiles} * grid.heads / problem.key_heads;
}

bool suits_strips(const Problem& problem, bool trains, const cuda::Device& device) {
  // A call that is over in a step or two of each warp is mostly launches, of which strips need only one.
  const double steps_for_each_sm = 1. * grid_of_strips(problem).blocks() * ceil_div(problem.keys, kStrip) *
                                   larger(problem.head_dim, 64) / (64 * device.multiprocessors);
  const bool few_keys = problem.keys <= 2 * kStrip;
  if (problem.dtype != DType::f32) {
    // Hopper's tiles take many queries past a few keys at the speed of memory.
    if (few_keys && (is_short(problem) || device.compute_capability != 90)) return true;
    return count_readers(problem) == 1 || steps_for_each_sm <= 16;
  }
  // fp32 can afford more, since the Hopper kernels take passes of their own to split it. But a block has room for
  // few warps of wide strips.
  if (larger(problem.head_dim, problem.value_dim) > 128) {
    return (count_readers(problem) <= 2 && stays_portable_in_fp32(problem, trains)) ||
           (!trains && steps_for_each_sm <= 64);
  }
  return stays_portable_in_fp32(problem, trains) ||
         (!trains && (count_readers(problem) <= 4 || few_keys || steps_for_each_sm <= 32));
}

// Enough to fill the GPU, and more for long walks, whose lengths a mask may make uneven.
int choose_warps(const StripVariant& variant, int64_t blocks, int steps, const cuda::Device& device) {
  // Where there are many, two blocks on an SM cover for each other's start and end.
  int most = blocks > 2 * device.multiprocessors ? variant.warps / 2 : variant.warps;
  while (strip_forward_bytes(variant, most) > device.shared_memory) --most;
  const int64_t room = int64_t{device.multiprocessors} * variant.warps / blocks;
  return static_cast<int>(clamp<int64_t>(larger<int64_t>(room, steps / 4), 1, smaller(steps, most)));
}

// The number of splits that is quickest by a rough model, in microseconds of an H100.
int choose_splits(const Problem& problem, int64_t blocks, int steps, int warps, const cuda::Device& device) {
  if (steps <= warps) return 1;
  constexpr double kBytesForEachSm = 23e3, kWave = 2, kMerge = 2.5;
  const double lone_step = problem.dtype == DType::f32 ? 3 : 1.2;  // With the memory to itself.
  const double step_bytes = 1. * kStrip * (problem.head_dim + problem.value_dim) * size_of(problem.dtype);
  const int slots = device.multiprocessors;

  const auto time = [&](int splits) {
    const int64_t items = blocks * splits, waves = ceil_div<int64_t>(items, slots), last = items - (waves - 1) * slots;
    const double lone = ceil_div(steps, splits * warps) * lone_step;
    const double share = step_bytes * steps / splits / (kBytesForEachSm * slots);  // Of a block in the memory's time.
    const double stragglers = problem.mask || problem.bias || problem.packing ? lone / 4 : 0;
    return (waves - 1) * std::hypot(share * slots, lone) + std::hypot(share * last, lone) + stragglers + waves * kWave +
           (splits > 1 ? kMerge : 0);
  };
  int best = 1;
  double best_time = time(1);
  for (int waves = 1; waves <= 5; ++waves) {
    const int splits = static_cast<int>(clamp<int64_t>(waves * slots / blocks, 1, ceil_div(steps, warps)));
    if (const double taken = time(splits); taken < best_time) best = splits, best_time = taken;
  }
  return best;
}

// Heads that share K and V each leave their own part of dK and dV. That repays its traffic only beside the costly tiles
// of fp32, and must not dwarf the inputs.
bool affords_parts_for_each_head(const Problem& problem) {
  constexpr double kMostTimesTheInputs = 8, kFreeBytes = 8 << 20;
  const double row_bytes = 4. * problem.batch * (problem.head_dim + problem.value_dim);
  const double input_rows = 1. * problem.heads * problem.queries + 1. * problem.key_heads * problem.keys;
  return problem.dtype == DType::f32 &&
         row_bytes * problem.heads * problem.keys <= larger(kMostTimesTheInputs * row_bytes * input_rows, kFreeBytes);
}

}  // namespace

// Such calls are bound by memory, and Hopper's passes that split K and V beforehand would multiply their traffic.
// But the backward pass of a short head that is too wide for strips would fill little of this family's tiles.
bool stays_portable_in_fp32(const Problem& problem, bool trains) {
  if (!is_short(problem)) return count_readers(problem) <= 2;
  return !trains || find_variant(kShortBackwardVariants, problem);
}

std::optional<StripForwardPlan> plan_strip_forward(const Problem& problem, bool trains, const cuda::Device& device) {
  const std::optional<int> index = find_variant(kStripForwardVariants, problem);
  if (!index || !suits_strips(problem, trains, device)) return {};
  Grid grid = grid_of_strips(problem);
  const int steps = ceil_div(problem.keys, kStrip);
  const int warps = choose_warps(kStripForwardVariants[*index], grid.blocks(), steps, device);
  grid.splits = choose_splits(problem, grid.blocks(), steps, warps, device);
  return StripForwardPlan{*index, warps, grid, pack_strip(problem)};
}

std::optional<ShortBackwardPlan> plan_short_backward(const BackwardParams& params, const cuda::Device& device) {
  const Problem& problem = params.problem;
  const std::optional<int> index = find_variant(kShortBackwardVariants, problem);
  if (!index || !is_short(problem) || problem.has_open_end()) return {};
  if (problem.group() > 1 && !affords_parts_for_each_head(problem)) return {};
  const StripVariant& variant = kShortBackwardVariants[*index];

  const ScoreView& gradient = params.grad_bias;
  const auto is_summed = [&](int64_t stride, int size) { return gradient && stride == 0 && size > 1; };
  if (is_summed(gradient.head_stride, problem.heads) || is_summed(gradient.query_stride, problem.queries) ||
      is_summed(gradient.key_stride, problem.keys)) {
    return {};
  }

  ShortBackwardPlan plan{.index = *index,
                         .query_strips = ceil_div(problem.queries, kStrip),
                         .key_strips = ceil_div(problem.keys, kStrip),
                         .parts = problem.batch,
                         .sums_grad_bias = is_summed(gradient.batch_stride, problem.batch)};
  // Q, dO, K and V; then for each score its weight, its gradient, and perhaps the sum of those.
  plan.shared_bytes =
      2 * (plan.query_strips + plan.key_strips) * variant.strip_bytes() +
      plan.query_strips * plan.key_strips * kStrip * kStrip * (2 * variant.bytes + (plan.sums_grad_bias ? 4 : 0));
  if (plan.shared_bytes > device.shared_memory) return {};
  // With so few blocks to an SM, Hopper's own kernel is as fast.
  if (device.compute_capability == 90 && variant.bytes == 2 && plan.shared_bytes > device.shared_memory / 3) return {};

  if (plan.sums_grad_bias) {
    // One wave of blocks, so that the parts take little memory. Counting on more warps than these risks a second wave.
    constexpr int kResidentWarps = 12;
    const int resident = smaller(device.shared_memory / plan.shared_bytes, kResidentWarps / plan.warps());
    plan.parts = clamp(device.multiprocessors * resident / problem.heads, 1, problem.batch);
  }
  return plan;
}

}  // namespace sdpa_memeff::portable
