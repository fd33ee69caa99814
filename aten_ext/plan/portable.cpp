#include "plan/portable.h"

#include <span>

namespace sdpa_memeff::portable {
namespace {

constexpr int kShortRows = 64;
constexpr int kWidestSlice = 256;        // No variant does a wider head in fewer slices than a streamed one with these.
constexpr int kFewestTilesPerSplit = 4;  // Below this, a block's start and its partial sums cost more than its tiles.
constexpr int kMostSplits = 128;

// Of its element size. That one takes every call that no other does.
constexpr bool is_last(std::span<const Variant> variants, size_t index) {
  return index + 1 == variants.size() || variants[index + 1].bytes != variants[index].bytes;
}

constexpr bool ends_streamed(std::span<const Variant> variants) {
  for (size_t index = 0; index < variants.size(); ++index) {
    if (is_last(variants, index) && !variants[index].streamed) return false;
  }
  return true;
}

// `rows` is the most that one block could use.
template <Pass kPass>
Plan choose_variant(const Problem& problem, int64_t rows) {
  static_assert(ends_streamed(variants_of<kPass>()), "the last variant of each element size must take any head dim");
  const auto& variants = variants_of<kPass>();
  for (int index = 0;; ++index) {
    const Variant& variant = variants[index];
    const bool wide_enough = larger(problem.head_dim, problem.value_dim) <= variant.slice ||
                             (variant.streamed && variant.slice == kWidestSlice);
    const bool tall_enough = variant.rows > kShortRows || rows <= variant.rows;
    if (variant.bytes == size_of(problem.dtype) && (is_last(variants, index) || (wide_enough && tall_enough))) {
      return {.index = index, .variant = variant, .grid = {}, .packing = HeadPacking::none(variant.rows)};
    }
  }
}

// As many as fit the GPU in one wave.
int choose_splits(int64_t blocks, int64_t tiles_per_block, Pass pass, const Variant& variant,
                  const cuda::Device& device) {
  const int per_multiprocessor = clamp(device.shared_memory / variant.shared_bytes(pass), 1, variant.blocks);
  const int64_t room = int64_t{device.multiprocessors} * per_multiprocessor / blocks;
  return static_cast<int>(clamp<int64_t>(smaller(room, tiles_per_block / kFewestTilesPerSplit), 1, kMostSplits));
}

Plan plan_unsplit_forward(const Problem& problem) {
  // The heads of a block must agree on which tiles to skip, and dropout draws for 16 rows of one head at a time.
  const ScoreView& summarized = problem.mask                     ? problem.mask
                                : should_summarize_bias(problem) ? problem.bias
                                                                 : ScoreView{};
  const int packable = summarized.head_stride == 0 ? problem.group() : 1;
  const int shift = larger(ceil_log2(problem.queries), problem.dropout ? 4 : 0);

  Plan plan = choose_variant<Pass::forward>(problem, int64_t{packable} << shift);
  if (shift < plan.packing.shift) plan.packing = {smaller(packable, plan.variant.rows >> shift), shift};
  plan.grid = {.tiles = ceil_div(problem.queries, plan.variant.rows),
               .heads = problem.key_heads * ceil_div(problem.group(), plan.packing.heads),
               .batch = problem.batch};
  return plan;
}

}  // namespace

Plan plan_forward(const Problem& problem, const cuda::Device& device) {
  Plan plan = plan_unsplit_forward(problem);
  plan.grid.slices = ceil_div(problem.value_dim, plan.variant.slice);
  const int key_tiles = ceil_div(problem.keys, plan.variant.columns);
  plan.grid.splits = choose_splits(plan.grid.blocks(), key_tiles, Pass::forward, plan.variant, device);
  return plan;
}

Plan plan_row_sums(const Problem& problem) { return plan_unsplit_forward(problem); }

Plan plan_query_gradient(const Problem& problem) {
  Plan plan = choose_variant<Pass::query_gradient>(problem, problem.queries);
  plan.grid = {.slices = ceil_div(problem.head_dim, plan.variant.slice),
               .tiles = ceil_div(problem.queries, plan.variant.rows),
               .heads = problem.heads,
               .batch = problem.batch};
  return plan;
}

Plan plan_key_gradient(const Problem& problem, const cuda::Device& device) {
  Plan plan = choose_variant<Pass::key_gradient>(problem, problem.keys);
  plan.grid = {.slices = ceil_div(larger(problem.head_dim, problem.value_dim), plan.variant.slice),
               .tiles = ceil_div(problem.keys, plan.variant.rows),
               .heads = problem.key_heads,
               .batch = problem.batch};
  const int64_t query_tiles = int64_t{problem.group()} * ceil_div(problem.queries, plan.variant.columns);
  if (problem.has_open_end()) return plan;  // Partial sums have room for problem.keys alone.
  plan.grid.splits = choose_splits(plan.grid.blocks(), query_tiles, Pass::key_gradient, plan.variant, device);
  return plan;
}

BiasGradientPlan plan_bias_gradient(const Problem& problem, const ScoreView& gradient, const cuda::Device& device) {
  const Plan chosen = choose_variant<Pass::bias_gradient>(problem, problem.queries);
  const Variant& variant = chosen.variant;
  const auto tiles_of = [&](const Extents& of) {
    return Extents{of.batch, of.heads, ceil_div(of.queries, variant.rows), ceil_div(of.keys, variant.columns)};
  };
  const Extents elements{gradient.batch_stride ? problem.batch : 1, gradient.head_stride ? problem.heads : 1,
                         gradient.query_stride ? problem.queries : 1, gradient.key_stride ? problem.keys : 1};
  const Extents owned = tiles_of(elements);
  const Extents summed = tiles_of({problem.batch / elements.batch, problem.heads / elements.heads,
                                   problem.queries / elements.queries, problem.keys / elements.keys});
  const int splits = choose_splits(owned.count(), summed.count(), Pass::bias_gradient, variant, device);
  const int parts = splits * (elements.queries < problem.queries ? variant.rows / 16 : 1);
  return {chosen.index, variant, elements, owned, summed, splits, parts};
}

bool should_summarize_bias(const Problem& problem) {
  const ScoreView& bias = problem.bias;
  if (!bias || problem.mask || !bias.has_aligned_rows()) return false;
  // The summary reads the bias once more, which must be little beside the kernels' reads, and costs a launch.
  return problem.readers_of(bias) >= 8 && problem.keys >= 256;
}

}  // namespace sdpa_memeff::portable
