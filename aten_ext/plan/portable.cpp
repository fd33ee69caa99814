// Plans the portable family's tiled kernels.
#include <stdexcept>

#include "plan/planners.h"

namespace sdpa_memeff::plan {
namespace {

constexpr int kShortRows = 64;
constexpr int kMostSplits = 128;

// The narrowest slice that holds the head, or else the widest.
template <Pass kPass>
std::optional<PortableKernel> find_kernel(Kernel kernel, const Problem& problem, const Target& target,
                                          bool wants_short = false) {
  const auto& table = variants_of<kPass>();
  const int width = larger(problem.head_dim, problem.value_dim);
  const auto index = choose_variant(kernel, table, problem, target, [&](int row) -> std::optional<double> {
    const PortableVariant& variant = table[row];
    if ((width > variant.width && !variant.chunked) || variant.memory > target.device.shared_memory) return {};
    constexpr double kRows = std::size(variants_of<kPass>());
    if (width > variant.slice) return 1e9 - kRows * variant.slice + row;
    return kRows * (variant.slice + (!variant.chunked && (variant.rows == kShortRows) != wants_short)) + row;
  });
  if (!index) return {};
  return PortableKernel{.index = *index, .variant = table[*index], .gqa = PackGqa::none(table[*index].rows)};
}

template <Pass kPass>
PortableKernel choose_kernel(Kernel kernel, const Problem& problem, const Target& target, bool wants_short = false) {
  if (const auto found = find_kernel<kPass>(kernel, problem, target, wants_short)) return *found;
  throw std::runtime_error("sdpa_memeff: no CUDA kernel has all the features that this call needs");
}

// As many as fit the GPU in one wave.
int count_splits(int64_t blocks, int64_t tiles, Pass pass, const PortableVariant& variant, const Target& target) {
  const int per_multiprocessor = clamp(target.device.shared_memory / variant.shared_bytes(pass), 1, variant.blocks);
  const int64_t room = int64_t{target.device.multiprocessors} * per_multiprocessor / blocks;
  return static_cast<int>(clamp<double>(smaller<double>(room, tiles / target.tuning->tiles_per_split), 1, kMostSplits));
}

// Packed sequences get blocks only for the tiles that they have.
void order_blocks(const Problem& problem, Listing::Of of, PortableKernel& kernel, const Target& target) {
  Grid& grid = kernel.grid;
  const int tiles = grid.tiles;
  if (problem.varlen) {
    grid.listing = list_tiles(problem, of, kernel.variant.rows);
    grid.tiles = grid.listing.capacity;
    grid.batch = 1;
  }
  // What a block reads of each of its columns, and for a query its fp32 row of dQ.
  const bool of_keys = of == Listing::Of::key_tiles;
  const int64_t column_bytes = int64_t{problem.head_dim + problem.value_dim} * size_of(problem.dtype) +
                               (of_keys ? int64_t{4} * problem.head_dim : 0);
  grid.order = order_slots(problem, grid.heads, grid.listing);
  grid.schedule = make_schedule({.order = grid.order,
                                 .listing = grid.listing,
                                 .tiles = tiles,
                                 .slots = int64_t{grid.batch} * grid.heads,
                                 .resident_blocks = target.device.multiprocessors * kernel.variant.blocks,
                                 .together = grid.order.batch_inner ? 1 : grid.heads / problem.key_heads,
                                 .shared_bytes = (of_keys ? problem.queries : problem.keys) * column_bytes,
                                 .uneven = may_skip_tiles(problem)},
                                *target.tuning);
}

// It takes launches and reads the bias once more, which must be little beside the pass. A mask takes its place.
BiasSummary plan_bias_summary(const Problem& problem, double effort, double scores_per_row, const Target& target) {
  const Tuning& tuning = *target.tuning;
  const ScoreView& bias = problem.bias;
  const double work =
      effort * effort_of_inputs(problem, tuning) * problem.batch * problem.heads * problem.queries * problem.keys;
  return {bias && !problem.mask && bias.has_aligned_rows() && problem.keys >= tuning.portable_summary_keys &&
              problem.readers_of(bias) >= tuning.portable_summary_readers &&
              work >= tuning.portable_summary_scores * target.device.multiprocessors,
          static_cast<float>(scores_per_row)};
}

PortableKernel plan_unsplit_forward(const Problem& problem, const BiasSummary& bias_summary, const Target& target) {
  // The heads of a block must agree on which tiles to skip, and dropout draws for 16 rows of one head at a time.
  const ScoreView& summarized = bias_summary.wanted ? problem.bias : problem.mask;
  const int packable = summarized.head_stride == 0 ? problem.group() : 1;
  const int shift = larger(ceil_log2(problem.queries), problem.dropout ? 4 : 0);

  // A short variant may have other tiles of keys, and so give other bits.
  const bool wants_short = !problem.batch_invariant && int64_t{packable} << shift <= kShortRows;
  auto plan = choose_kernel<Pass::forward>(Kernel::portable_forward, problem, target, wants_short);
  if (shift < plan.gqa.shift) plan.gqa = {smaller(packable, plan.variant.rows >> shift), shift};
  plan.grid = {.tiles = ceil_div(problem.queries, plan.variant.rows),
               .heads = problem.key_heads * ceil_div(problem.group(), plan.gqa.heads),
               .batch = problem.batch};
  return plan;
}

PortableKernel plan_query_gradient(const Problem& problem, const Target& target) {
  auto plan = choose_kernel<Pass::query_gradient>(Kernel::portable_dq, problem, target);
  plan.grid = {.slices = ceil_div(problem.head_dim, plan.variant.slice),
               .tiles = ceil_div(problem.queries, plan.variant.rows),
               .heads = problem.heads,
               .batch = problem.batch};
  order_blocks(problem, Listing::Of::query_tiles, plan, target);
  return plan;
}

// For the two kernels whose rows are keys.
PortableKernel divide_keys(const Problem& problem, Pass pass, PortableKernel plan, const Target& target) {
  plan.grid = {.slices = ceil_div(larger(problem.head_dim, problem.value_dim), plan.variant.slice),
               .tiles = ceil_div(problem.keys, plan.variant.rows),
               .heads = problem.key_heads,
               .batch = problem.batch};
  if (!problem.has_open_end()) {  // Partial sums have room for problem.keys alone.
    const int64_t query_tiles = int64_t{problem.group()} * ceil_div(problem.queries, plan.variant.columns);
    plan.grid.splits = count_splits(plan.grid.blocks(), query_tiles, pass, plan.variant, target);
  }
  order_blocks(problem, Listing::Of::key_tiles, plan, target);
  return plan;
}

std::optional<PortableKernel> plan_fused(const Problem& problem, const Target& target) {
  if (target.forced && target.forced->kernel == Kernel::portable_dkv) return {};
  const auto kernel = find_kernel<Pass::backward>(Kernel::portable_backward, problem, target);
  return kernel ? divide_keys(problem, Pass::backward, *kernel, target) : kernel;
}

// The fused kernel has dS in the inputs' dtype alone.
BiasGradMode choose_fused_bias_grad(const BackwardParams& params, const Target& target) {
  const BiasGradMode mode = choose_bias_grad(params, target.deterministic);
  return mode == BiasGradMode::stored && params.grad_bias.dtype != params.problem.dtype ? BiasGradMode::delegated
                                                                                        : mode;
}

BiasGradientKernel plan_bias_gradient(const Problem& problem, const ScoreView& gradient, const Target& target) {
  const auto chosen = choose_kernel<Pass::bias_gradient>(Kernel::portable_dbias, problem, target);
  const PortableVariant& variant = chosen.variant;
  const auto tiles_of = [&](const Extents& of) {
    return Extents{of.batch, of.heads, ceil_div(of.queries, variant.rows), ceil_div(of.keys, variant.columns)};
  };
  const Extents elements{gradient.batch_stride ? problem.batch : 1, gradient.head_stride ? problem.heads : 1,
                         gradient.query_stride ? problem.queries : 1, gradient.key_stride ? problem.keys : 1};
  const Extents owned = tiles_of(elements);
  const Extents summed = tiles_of({problem.batch / elements.batch, problem.heads / elements.heads,
                                   problem.queries / elements.queries, problem.keys / elements.keys});
  const int splits = count_splits(owned.count(), summed.count(), Pass::bias_gradient, variant, target);
  const int parts = splits * (elements.queries < problem.queries ? variant.rows / 16 : 1);
  return {chosen.index, variant, elements, owned, summed, splits, parts};
}

}  // namespace

PortableForward plan_portable_forward(const Problem& problem, const Target& target) {
  const BiasSummary summary = plan_bias_summary(problem, 1, target.tuning->forward_scores_per_row, target);
  PortableKernel kernel = plan_unsplit_forward(problem, summary, target);
  kernel.grid.slices = ceil_div(problem.value_dim, kernel.variant.slice);
  const int key_tiles = ceil_div(problem.keys, kernel.variant.columns);
  if (!problem.batch_invariant) {
    kernel.grid.splits = count_splits(kernel.grid.blocks(), key_tiles, Pass::forward, kernel.variant, target);
  }
  order_blocks(problem, Listing::Of::query_tiles, kernel, target);
  return {portable_arithmetic(problem, target), summary, kernel};
}

PortableBackward plan_portable_backward(const BackwardParams& params, float large_logsumexp, const Target& target) {
  const Problem& problem = params.problem;
  PortableBackward plan{
      portable_arithmetic(problem, target),
      plan_bias_summary(problem, target.tuning->backward_effort, target.tuning->backward_scores_per_row, target),
      large_logsumexp};
  const bool sums_keys = params.grad_key || params.grad_value;
  if (sums_keys) plan.fused = plan_fused(problem, target);
  plan.bias_grad = plan.fused         ? choose_fused_bias_grad(params, target)
                   : params.grad_bias ? BiasGradMode::delegated
                                      : BiasGradMode::none;
  // Skipped tiles of a stored bias gradient have to be cleared, which costs what skipping them saves.
  plan.bias_summary.wanted &= plan.bias_grad != BiasGradMode::stored;
  plan.skips_tiles = may_skip_tiles(problem) || plan.bias_summary.wanted;
  if (problem.bias) {
    plan.refine_lse = plan_unsplit_forward(problem, plan.bias_summary, target);
    order_blocks(problem, Listing::Of::query_tiles, *plan.refine_lse, target);
  }
  // The fused kernel's blocks add to dQ in any order.
  const bool dq_apart =
      !plan.fused || target.deterministic || (target.forced && target.forced->kernel == Kernel::portable_dq);
  if (params.grad_query && dq_apart) plan.dq = plan_query_gradient(problem, target);
  if (sums_keys && !plan.fused) {
    const auto kernel = choose_kernel<Pass::key_gradient>(Kernel::portable_dkv, problem, target);
    plan.dkv = divide_keys(problem, Pass::key_gradient, kernel, target);
  }
  if (plan.bias_grad == BiasGradMode::delegated) plan.dbias = plan_bias_gradient(problem, params.grad_bias, target);
  return plan;
}

}  // namespace sdpa_memeff::plan
