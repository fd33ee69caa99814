// Plans the portable family's tiled kernels.
#include <stdexcept>

#include "plan/planners.h"

namespace sdpa_memeff::plan {
namespace {

constexpr int kShortRows = 64;
constexpr int kWidestSlice = 256;  // No variant does a wider head in fewer slices than a chunked one with these.
constexpr int kMostSplits = 128;

// The first row that suits the call, or else the last that can run it. `rows` is the most that one block could use.
template <Pass kPass>
PortableKernel choose_kernel(Kernel kernel, const Problem& problem, int64_t rows, const Target& target) {
  const auto& table = variants_of<kPass>();
  const int width = larger(problem.head_dim, problem.value_dim);
  const auto index = choose_variant(kernel, table, problem, target, [&](int row) -> std::optional<double> {
    const PortableVariant& variant = table[row];
    if (width > variant.width && !variant.chunked) return {};
    const bool wide_enough = width <= variant.slice || variant.slice == kWidestSlice;
    const bool tall_enough = variant.rows > kShortRows || rows <= variant.rows;
    return wide_enough && tall_enough ? row : 2 * std::ssize(table) - row;
  });
  if (!index) throw std::runtime_error("sdpa_memeff: no CUDA kernel has all the features that this call needs");
  return {.index = *index, .variant = table[*index], .gqa = PackGqa::none(table[*index].rows)};
}

// As many as fit the GPU in one wave.
int count_splits(int64_t blocks, int64_t tiles, Pass pass, const PortableVariant& variant, const Target& target) {
  const int per_multiprocessor = clamp(target.device.shared_memory / variant.shared_bytes(pass), 1, variant.blocks);
  const int64_t room = int64_t{target.device.multiprocessors} * per_multiprocessor / blocks;
  return static_cast<int>(clamp<double>(smaller<double>(room, tiles / target.tuning->tiles_per_split), 1, kMostSplits));
}

// Packed sequences get blocks only for the tiles that they have.
void list_packed_tiles(const Problem& problem, Listing::Of of, PortableKernel& kernel) {
  if (!problem.varlen) return;
  kernel.grid.listing = list_tiles(problem, of, kernel.variant.rows);
  kernel.grid.tiles = kernel.grid.listing.capacity;
  kernel.grid.batch = 1;
}

// It reads the bias once more, which must be little beside the kernels' reads. A mask takes its place.
BiasSummary plan_bias_summary(const Problem& problem, double scores_per_row, const Tuning& tuning) {
  const ScoreView& bias = problem.bias;
  return {bias && !problem.mask && bias.has_aligned_rows() && problem.keys >= tuning.portable_summary_keys &&
              problem.readers_of(bias) >= tuning.portable_summary_readers,
          static_cast<float>(scores_per_row)};
}

PortableKernel plan_unsplit_forward(const Problem& problem, const BiasSummary& bias_summary, const Target& target) {
  // The heads of a block must agree on which tiles to skip, and dropout draws for 16 rows of one head at a time.
  const ScoreView& summarized = bias_summary.wanted ? problem.bias : problem.mask;
  const int packable = summarized.head_stride == 0 ? problem.group() : 1;
  const int shift = larger(ceil_log2(problem.queries), problem.dropout ? 4 : 0);

  // A short variant may have other tiles of keys.
  const int64_t rows = problem.batch_invariant ? kMaxLength : int64_t{packable} << shift;
  auto plan = choose_kernel<Pass::forward>(Kernel::portable_forward, problem, rows, target);
  if (shift < plan.gqa.shift) plan.gqa = {smaller(packable, plan.variant.rows >> shift), shift};
  plan.grid = {.tiles = ceil_div(problem.queries, plan.variant.rows),
               .heads = problem.key_heads * ceil_div(problem.group(), plan.gqa.heads),
               .batch = problem.batch};
  return plan;
}

PortableKernel plan_query_gradient(const Problem& problem, const Target& target) {
  auto plan = choose_kernel<Pass::query_gradient>(Kernel::portable_dq, problem, problem.queries, target);
  plan.grid = {.slices = ceil_div(problem.head_dim, plan.variant.slice),
               .tiles = ceil_div(problem.queries, plan.variant.rows),
               .heads = problem.heads,
               .batch = problem.batch};
  list_packed_tiles(problem, Listing::Of::query_tiles, plan);
  return plan;
}

PortableKernel plan_key_gradient(const Problem& problem, const Target& target) {
  auto plan = choose_kernel<Pass::key_gradient>(Kernel::portable_dkv, problem, problem.keys, target);
  plan.grid = {.slices = ceil_div(larger(problem.head_dim, problem.value_dim), plan.variant.slice),
               .tiles = ceil_div(problem.keys, plan.variant.rows),
               .heads = problem.key_heads,
               .batch = problem.batch};
  if (!problem.has_open_end()) {  // Partial sums have room for problem.keys alone.
    const int64_t query_tiles = int64_t{problem.group()} * ceil_div(problem.queries, plan.variant.columns);
    plan.grid.splits = count_splits(plan.grid.blocks(), query_tiles, Pass::key_gradient, plan.variant, target);
  }
  list_packed_tiles(problem, Listing::Of::key_tiles, plan);
  return plan;
}

BiasGradientKernel plan_bias_gradient(const Problem& problem, const ScoreView& gradient, const Target& target) {
  const auto chosen = choose_kernel<Pass::bias_gradient>(Kernel::portable_dbias, problem, problem.queries, target);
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
  const BiasSummary summary = plan_bias_summary(problem, target.tuning->forward_scores_per_row, *target.tuning);
  PortableKernel kernel = plan_unsplit_forward(problem, summary, target);
  kernel.grid.slices = ceil_div(problem.value_dim, kernel.variant.slice);
  const int key_tiles = ceil_div(problem.keys, kernel.variant.columns);
  if (!problem.batch_invariant) {
    kernel.grid.splits = count_splits(kernel.grid.blocks(), key_tiles, Pass::forward, kernel.variant, target);
  }
  list_packed_tiles(problem, Listing::Of::query_tiles, kernel);
  return {portable_arithmetic(problem, target), summary, kernel};
}

PortableBackward plan_portable_backward(const BackwardParams& params, float large_logsumexp, const Target& target) {
  const Problem& problem = params.problem;
  PortableBackward plan{portable_arithmetic(problem, target),
                        plan_bias_summary(problem, target.tuning->backward_scores_per_row, *target.tuning),
                        large_logsumexp};
  if (problem.bias) {
    plan.refine_lse = plan_unsplit_forward(problem, plan.bias_summary, target);
    list_packed_tiles(problem, Listing::Of::query_tiles, *plan.refine_lse);
  }
  if (params.grad_query) plan.dq = plan_query_gradient(problem, target);
  if (params.grad_key || params.grad_value) plan.dkv = plan_key_gradient(problem, target);
  if (params.grad_bias) plan.dbias = plan_bias_gradient(problem, params.grad_bias, target);
  return plan;
}

}  // namespace sdpa_memeff::plan
