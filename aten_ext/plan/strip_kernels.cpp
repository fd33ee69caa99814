// Plans the decoding kernel and the short backward kernel.
#include "plan/planners.h"

namespace sdpa_memeff::plan {
namespace {

// Of equally narrow rows, the one with the fewest features.
template <size_t kCount>
std::optional<int> narrowest(Kernel kernel, const StripVariant (&table)[kCount], const Problem& problem,
                             const Target& target) {
  return choose_variant(kernel, table, problem, target, [&](int row) -> std::optional<double> {
    if (larger(problem.head_dim, problem.value_dim) > table[row].width) return {};
    return table[row].width + std::popcount(table[row].features) / 32.;
  });
}

// Dropout draws for 16 rows of one head at a time.
PackGqa pack_strip(const Problem& problem) {
  if (problem.dropout || problem.queries > kStrip / 2) return PackGqa::none(kStrip);
  const int shift = ceil_log2(problem.queries);
  return {smaller(problem.group(), kStrip >> shift), shift};
}

// Enough to fill the GPU, and more for long walks.
int choose_warps(const StripVariant& variant, int64_t blocks, int steps, const Target& target) {
  const Device& device = target.device;
  // Where there are many, two blocks on an SM cover for each other's start and end.
  int most = blocks > 2 * device.multiprocessors ? variant.warps / 2 : variant.warps;
  while (variant.decode_bytes(most) > device.shared_memory) --most;
  const int64_t room = int64_t{device.multiprocessors} * variant.warps / blocks;
  const double wanted = larger<double>(room, steps / target.tuning->decode_steps_per_warp);
  return static_cast<int>(clamp<double>(wanted, 1, smaller(steps, most)));
}

double time_of_step(const Problem& problem, const Tuning& tuning) {
  return problem.dtype == DType::f32 ? tuning.decode_step_us_fp32 : tuning.decode_step_us;
}

// The split-K that is quickest by a rough model, among those that fill a few whole waves of blocks.
int choose_decode_splits(const Problem& problem, int64_t blocks, int steps, int warps, const Target& target) {
  constexpr int kMostWaves = 5;
  if (steps <= warps) return 1;
  const Tuning& tuning = *target.tuning;
  const double step_bytes = 1. * kStrip * (problem.head_dim + problem.value_dim) * size_of(problem.dtype);
  const int wave = target.device.multiprocessors;

  const auto time = [&](int splits) {
    const int64_t items = blocks * splits, waves = ceil_div<int64_t>(items, wave), last = items - (waves - 1) * wave;
    const double latency = ceil_div(steps, splits * warps) * time_of_step(problem, tuning);
    const double transfer = step_bytes * steps / splits / (tuning.decode_bytes_per_us * wave);  // Of one block's keys.
    const double stragglers = problem.bias || may_skip_tiles(problem) ? latency * tuning.decode_straggle : 0;
    return (waves - 1) * std::hypot(transfer * wave, latency) + std::hypot(transfer * last, latency) + stragglers +
           waves * tuning.decode_wave_us + (splits > 1 ? tuning.decode_merge_us : 0);
  };
  int best = 1;
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const int splits = static_cast<int>(clamp<int64_t>(waves * wave / blocks, 1, ceil_div(steps, warps)));
    if (time(splits) < time(best)) best = splits;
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

Grid grid_of_strips(const Problem& problem) {
  return {.tiles = ceil_div(problem.queries, kStrip),
          .heads = problem.key_heads * ceil_div(problem.group(), pack_strip(problem).heads),
          .batch = problem.batch};
}

std::optional<Decode> plan_decode(const Problem& problem, const Target& target) {
  const std::optional<int> index = narrowest(Kernel::decode, kDecodeVariants, problem, target);
  if (!index) return {};
  const StripVariant& variant = kDecodeVariants[*index];
  const Tuning& tuning = *target.tuning;
  Grid grid = grid_of_strips(problem);
  const int steps = ceil_div(problem.keys, kStrip);
  int warps = choose_warps(variant, grid.blocks(), steps, target);
  grid.splits = choose_decode_splits(problem, grid.blocks(), steps, warps, target);

  const double longest_block = ceil_div(steps, grid.splits * warps) * time_of_step(problem, tuning);
  if (variant.takes_list(/*common=*/false) && grid.tiles == 1 && has_uneven_keys(problem) &&
      longest_block >= tuning.ragged_us) {
    warps = choose_warps(variant, /*blocks=*/INT32_MAX, steps, target);
    const double resident = target.device.multiprocessors * (variant.warps / warps);
    grid.listing = list_splits(problem, tuning.ragged_waves * resident / grid.heads,
                               static_cast<int>(tuning.ragged_steps) * warps * kStrip);
    grid.listing.tickets = problem.heads;
    grid.batch = grid.listing.capacity;
    grid.splits = 1;
  }
  const bool common = variant.has_common_form() && is_common(problem) && !grid.listing;
  return Decode{*index, common, portable_arithmetic(problem, target), warps, grid, pack_strip(problem)};
}

std::optional<ShortBackward> plan_short_backward(const BackwardParams& params, const Target& target) {
  const Problem& problem = params.problem;
  if (!is_short(problem) || (problem.group() > 1 && !affords_parts_for_each_head(problem))) return {};
  const std::optional<int> index = narrowest(Kernel::short_backward, kShortBackwardVariants, problem, target);

  const ScoreView& gradient = params.grad_bias;
  const auto is_summed = [&](int64_t stride, int size) { return gradient && stride == 0 && size > 1; };
  if (!index || is_summed(gradient.head_stride, problem.heads) || is_summed(gradient.query_stride, problem.queries) ||
      is_summed(gradient.key_stride, problem.keys)) {
    return {};
  }

  ShortBackward plan{.index = *index,
                     .common = kShortBackwardVariants[*index].has_common_form() && is_common(problem),
                     .arithmetic = portable_arithmetic(problem, target),
                     .query_strips = ceil_div(problem.queries, kStrip),
                     .key_strips = ceil_div(problem.keys, kStrip),
                     .parts = problem.batch,
                     .sums_grad_bias = is_summed(gradient.batch_stride, problem.batch)};
  // Q, dO, K and V; then for each score its weight, its gradient, and perhaps the sum of those.
  const int score_bytes = 2 * size_of(problem.dtype) + (plan.sums_grad_bias ? 4 : 0);
  plan.shared_bytes = 2 * (plan.query_strips + plan.key_strips) * kShortBackwardVariants[*index].strip_bytes() +
                      plan.query_strips * plan.key_strips * kStrip * kStrip * score_bytes;
  if (plan.shared_bytes > target.device.shared_memory) return {};

  if (plan.sums_grad_bias) {  // One wave of blocks, so that the parts take little memory.
    const int resident = smaller<int>(target.device.shared_memory / plan.shared_bytes,
                                      target.tuning->short_backward_warps / plan.warps());
    plan.parts = clamp(target.device.multiprocessors * resident / problem.heads, 1, problem.batch);
  }
  return plan;
}

}  // namespace sdpa_memeff::plan
