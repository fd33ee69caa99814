#include "cuda/portable/run.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "cuda/passes/scores.h"
#include "cuda/passes/summary.h"
#include "cuda/portable/args.h"

namespace sdpa_memeff::portable {
namespace {

// The tallest tile of queries that a backward kernel reads statistics for.
constexpr int kStatPadding = 128;

bool is_aligned(const ScoreView& view, const Problem& problem) {
  return view.dtype == problem.dtype && view.has_aligned_rows();
}

// Room for the partial sums of a bias's gradient, one after the other.
ScoreView allocate_parts(int parts, const Extents& elements, const cuda::Context& context) {
  const int64_t matrix = int64_t{elements.queries} * elements.keys;
  return {.data = context.scratch<float>(parts * elements.count()),
          .dtype = DType::f32,
          .batch_stride = elements.heads * matrix,
          .head_stride = matrix,
          .query_stride = elements.keys,
          .key_stride = 1};
}

// Calls start(args) with the results in place, or with partial ones, which it then merges. The kernel merges
// listed splits itself.
template <class Start>
void run_forward(ForwardArgs args, const ForwardParams& params, const cuda::Context& context, Start start) {
  const plan::Listing& listing = args.grid.listing;
  if (args.grid.splits > 1 || listing.splits_keys()) {
    args.epilogue = plan::Epilogue::split_k;
    args.partial =
        passes::allocate_partial_outputs(params.problem, args.grid.splits, listing, args.scoring.work, context);
  }
  if (args.grid.splits == 1) {
    args.out = params.out;
    args.logsumexp = params.logsumexp;
    args.empty_logsumexp = params.empty_logsumexp;
  }
  start(args);
  if (args.grid.splits > 1) passes::merge_outputs(args.partial, params, context);
}

Scoring without_summary(const Problem& problem, plan::Arithmetic arithmetic) {
  // Only the backward pass rounds a score that is scaled late. In fp32 the passes' weights would then differ enough to
  // show in dQ.
  const bool early =
      problem.dtype == DType::f32 || problem.bias || !problem.score.is_plain() || problem.batch_invariant;
  return {.problem = problem,
          .aligned_bias = is_aligned(problem.bias, problem),
          .arithmetic = arithmetic,
          .scales_early = early,
          .late_scale = early ? 1 : problem.score.scale,
          .allows_plain_tiles = !early && !problem.dropout && !problem.pages};
}

Scoring with_work(Scoring scoring, const plan::Listing& listing, const cuda::Context& context) {
  if (listing) scoring.work = passes::list_work(scoring.problem, listing, scoring.ranges, context);
  return scoring;
}

// Hands out a pass's Scoring for each of its kernels. Those whose tiles agree share their summaries.
class Scorings {
 public:
  template <class Plan>
  Scorings(const Plan& plan, const Problem& problem, const cuda::Context& context)
      : bare_(without_summary(problem, plan.arithmetic)), bias_summary_(plan.bias_summary), context_(context) {}

  Scoring of(const plan::PortableVariant& variant, const plan::Listing& listing, bool transposed = false) {
    const tile::TileShape shape = transposed ? tile::TileShape{variant.columns, variant.rows, true}
                                             : tile::TileShape{variant.rows, variant.columns};
    auto found = std::ranges::find(made_, shape, &Made::first);
    if (found == made_.end()) found = made_.insert(found, {shape, summarize(shape)});
    Scoring scoring = found->second;
    // The loops for plain tiles have no branches between their products.
    scoring.allows_plain_tiles &=
        variant.skips_nothing_of(smaller(scoring.problem.head_dim, scoring.problem.value_dim));
    return with_work(scoring, listing, context_);
  }

 private:
  using Made = std::pair<tile::TileShape, Scoring>;

  Scoring summarize(tile::TileShape shape) const {
    Scoring scoring = bare_;
    const Problem& problem = scoring.problem;
    if (problem.ranges) scoring.ranges = passes::summarize_ranges(problem, shape, context_);
    if (problem.mask) {
      scoring.summary = passes::summarize_mask(problem, shape, context_);
    } else if (bias_summary_.wanted) {
      scoring.summary = passes::summarize_bias(problem, shape, bias_summary_.scores_per_row, context_);
    }
    return scoring;
  }

  const Scoring bare_;
  const plan::BiasSummary bias_summary_;
  const cuda::Context& context_;
  std::vector<Made> made_;
};

// Makes room for what the fused kernel adds to. Returns what must be cleared first.
passes::DqSetup allocate_sums(BackwardArgs& args, const plan::PortableBackward& plan, const BackwardParams& params,
                              const cuda::Context& context) {
  if (!plan.fused) return {};
  if (params.grad_query && !plan.dq) args.grad_query_sum = passes::grad_query_accum(params.problem);
  if (plan.bias_grad == plan::BiasGradMode::reduced) args.grad_bias_sum = passes::grad_bias_accum(params);
  const size_t query_bytes = args.grad_query_sum.bytes(), bytes = query_bytes + args.grad_bias_sum.bytes();
  char* const zeroed = bytes ? context.scratch<char>(bytes) : nullptr;
  if (query_bytes) args.grad_query_sum.data = reinterpret_cast<float*>(zeroed);
  if (bytes > query_bytes) args.grad_bias_sum.data = reinterpret_cast<float*>(zeroed + query_bytes);
  args.grad_query_sum.by_element = args.grad_bias_sum.by_element = true;
  return {.zeroed = zeroed, .zeroed_bytes = bytes};
}

// For the two kernels whose rows are keys.
template <class Args>
void run_over_keys(const plan::PortableKernel& kernel, Args args, Scorings& scorings, const BackwardParams& params,
                   const passes::RowStats& stats, const cuda::Context& context) {
  static_cast<KeyGradientArgs&>(args) = {scorings.of(kernel.variant, kernel.grid.listing, /*transposed=*/true),
                                         kernel.grid,
                                         params.grad_out,
                                         stats,
                                         params.grad_key,
                                         params.grad_value};
  if (kernel.grid.splits > 1) args.partial = passes::allocate_partial_grads(params, kernel.grid.splits, context);
  launch(kernel.index, args, kernel.grid.blocks(), context);
  if (kernel.grid.splits > 1) passes::merge_grads(args.partial, params, context);
}

void run_bias_gradient(const plan::BiasGradientKernel& kernel, const Scoring& scoring, const BackwardParams& params,
                       const passes::RowStats& stats, const cuda::Context& context) {
  const Extents& elements = kernel.elements;
  const ScoreView sums = kernel.parts > 1 ? allocate_parts(kernel.parts, elements, context) : params.grad_bias;
  const BiasGradientArgs args{.scoring = scoring,
                              .plan = kernel,
                              .grad_out = params.grad_out,
                              .stats = stats,
                              .sums = sums,
                              .part_stride = elements.count(),
                              .aligned_sums = is_aligned(sums, params.problem)};
  launch(kernel.index, args, kernel.blocks(), context);
  if (kernel.parts > 1) {
    sum_bias_gradient(static_cast<float*>(sums.data), kernel.parts, elements, params.grad_bias, context);
  }
}

}  // namespace

void run(const plan::PortableForward& plan, const ForwardParams& params, const cuda::Context& context) {
  const plan::PortableKernel& kernel = plan.kernel;
  run_forward(
      {Scorings(plan, params.problem, context).of(kernel.variant, kernel.grid.listing), kernel.grid, kernel.gqa},
      params, context, [&](const ForwardArgs& args) { launch(kernel.index, args, kernel.grid.blocks(), context); });
}

void run(const plan::Decode& plan, const ForwardParams& params, const cuda::Context& context) {
  run_forward(
      {with_work(without_summary(params.problem, plan.arithmetic), plan.grid.listing, context), plan.grid, plan.gqa},
      params, context, [&](const ForwardArgs& args) { launch(plan, args, context); });
}

void run(const plan::PortableBackward& plan, const BackwardParams& params, const cuda::Context& context) {
  BackwardArgs fused{{}, {}, {}, {}, passes::BiasMatrices(params)};
  const passes::RowStats stats = passes::compute_row_stats(params,
                                                           {.query_tile = kStatPadding,
                                                            .large_logsumexp = plan.large_logsumexp,
                                                            .dq = allocate_sums(fused, plan, params, context)},
                                                           context);
  Scorings scorings(plan, params.problem, context);
  if (const auto& kernel = plan.refine_lse) {  // Blocks without a row that needs this return at once.
    const ForwardArgs args{.scoring = scorings.of(kernel->variant, kernel->grid.listing),
                           .grid = kernel->grid,
                           .gqa = kernel->gqa,
                           .epilogue = plan::Epilogue::lse_low,
                           .stats = stats};
    launch(kernel->index, args, kernel->grid.blocks(), context);
  }
  if (plan.bias_grad == plan::BiasGradMode::stored) {
    fused.grad_bias = params.grad_bias;
    if (plan.skips_tiles) passes::clear_scores(params.grad_bias, params.problem, context);
  }
  if (plan.fused) run_over_keys(*plan.fused, fused, scorings, params, stats, context);
  if (fused.grad_query_sum.data) passes::store_grad_query(fused.grad_query_sum, params, context);
  if (fused.grad_bias_sum.data) passes::store_grad_bias(fused.grad_bias_sum, params, context);
  if (const auto& kernel = plan.dq) {
    const QueryGradientArgs args{scorings.of(kernel->variant, kernel->grid.listing), kernel->grid, params.grad_out,
                                 stats, params.grad_query};
    launch(kernel->index, args, kernel->grid.blocks(), context);
  }
  if (plan.dkv) run_over_keys(*plan.dkv, KeyGradientArgs{}, scorings, params, stats, context);
  if (plan.dbias) run_bias_gradient(*plan.dbias, scorings.of(plan.dbias->variant, {}), params, stats, context);
}

void run(const plan::ShortBackward& plan, const BackwardParams& params, const cuda::Context& context) {
  const Problem& problem = params.problem;
  const Extents elements{1, problem.heads, problem.queries, problem.keys};
  const ScoreView sums = plan.sums_grad_bias ? allocate_parts(plan.parts, elements, context) : params.grad_bias;
  const int group = problem.group();
  const auto partial = group > 1 ? passes::allocate_partial_grads(params, group, context) : passes::PartialGrads{};
  launch({.params = params,
          .plan = plan,
          .sums = sums,
          .aligned_sums = is_aligned(sums, problem) && !problem.varlen,
          .partial = partial},
         context);
  if (group > 1) passes::merge_grads(partial, params, context);
  if (plan.sums_grad_bias) {
    sum_bias_gradient(static_cast<float*>(sums.data), plan.parts, elements, params.grad_bias, context);
  }
}

}  // namespace sdpa_memeff::portable
