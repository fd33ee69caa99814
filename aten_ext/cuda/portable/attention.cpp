#include "cuda/portable/attention.h"

#include <utility>
#include <vector>

#include "cuda/portable/args.h"
#include "cuda/prepare/summary.h"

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

// Calls start(args) with the results in place, or with partial ones, which it then merges.
template <class Start>
void run_forward(ForwardArgs args, const ForwardParams& params, const cuda::Context& context, Start start) {
  if (args.grid.splits > 1) {
    args.partial = prepare::allocate_partial_outputs(params.problem, args.grid.splits, context);
  } else {
    args.out = params.out;
    args.logsumexp = params.logsumexp;
    args.empty_logsumexp = params.empty_logsumexp;
  }
  start(args);
  if (args.grid.splits > 1) prepare::merge_outputs(args.partial, params, context);
}

// Hands out a call's Scoring for each kernel. Kernels whose tiles agree share a summary.
class Scorings {
 public:
  Scorings(const Problem& problem, const cuda::Context& context) : problem_(problem), context_(context) {}

  Scoring of(Pass pass, const Variant& variant) {
    const tile::TileShape shape = pass == Pass::key_gradient ? tile::TileShape{variant.columns, variant.rows, true}
                                                             : tile::TileShape{variant.rows, variant.columns};
    return with(summary(shape));
  }

  Scoring with(const tile::TileSummary& summary) const {
    return {.problem = problem_,
            .summary = summary,
            .aligned_bias = is_aligned(problem_.bias, problem_),
            .allow_tf32 = context_.settings.allow_tf32};
  }

 private:
  tile::TileSummary summary(tile::TileShape shape) {
    if (!problem_.mask && !should_summarize_bias(problem_)) return {};
    for (const auto& [known, summary] : made_) {
      if (known.queries == shape.queries && known.keys == shape.keys && known.transposed == shape.transposed) {
        return summary;
      }
    }
    made_.emplace_back(shape, problem_.mask ? prepare::summarize_mask(problem_, shape, context_)
                                            : prepare::summarize_bias(problem_, shape, context_));
    return made_.back().second;
  }

  const Problem& problem_;
  const cuda::Context& context_;
  std::vector<std::pair<tile::TileShape, tile::TileSummary>> made_;
};

// Blocks without a row that needs this return at once.
void recover_residuals(const Problem& problem, const prepare::RowStats& stats, Scorings& scorings,
                       const cuda::Context& context) {
  const Plan plan = plan_row_sums(problem);
  ForwardArgs args{
      .scoring = scorings.of(Pass::forward, plan.variant), .grid = plan.grid, .packing = plan.packing, .stats = stats};
  launch(plan.index, args, plan.grid.blocks(), context);
}

void query_gradient(const BackwardParams& params, const prepare::RowStats& stats, Scorings& scorings,
                    const cuda::Context& context) {
  const Plan plan = plan_query_gradient(params.problem);
  const QueryGradientArgs args{.scoring = scorings.of(Pass::query_gradient, plan.variant),
                               .grid = plan.grid,
                               .grad_out = params.grad_out,
                               .stats = stats,
                               .grad_query = params.grad_query};
  launch(plan.index, args, plan.grid.blocks(), context);
}

void key_gradient(const BackwardParams& params, const prepare::RowStats& stats, Scorings& scorings,
                  const cuda::Context& context) {
  const Plan plan = plan_key_gradient(params.problem, context.device);
  KeyGradientArgs args{.scoring = scorings.of(Pass::key_gradient, plan.variant),
                       .grid = plan.grid,
                       .grad_out = params.grad_out,
                       .stats = stats,
                       .grad_key = params.grad_key,
                       .grad_value = params.grad_value};
  if (plan.grid.splits > 1) args.partial = prepare::allocate_partial_grads(params, plan.grid.splits, context);
  launch(plan.index, args, plan.grid.blocks(), context);
  if (plan.grid.splits > 1) prepare::merge_grads(args.partial, params, context);
}

void bias_gradient(const BackwardParams& params, const prepare::RowStats& stats, Scorings& scorings,
                   const cuda::Context& context) {
  const BiasGradientPlan plan = plan_bias_gradient(params.problem, params.grad_bias, context.device);
  const Extents& elements = plan.elements;
  const ScoreView sums = plan.parts > 1 ? allocate_parts(plan.parts, elements, context) : params.grad_bias;
  const BiasGradientArgs args{.scoring = scorings.of(Pass::bias_gradient, plan.variant),
                              .plan = plan,
                              .grad_out = params.grad_out,
                              .stats = stats,
                              .sums = sums,
                              .part_stride = elements.count(),
                              .aligned_sums = is_aligned(sums, params.problem)};
  launch(plan.index, args, plan.blocks(), context);
  if (plan.parts > 1)
    sum_bias_gradient(static_cast<float*>(sums.data), plan.parts, elements, params.grad_bias, context);
}

}  // namespace

void forward(const ForwardParams& params, const cuda::Context& context) {
  const Plan plan = plan_forward(params.problem, context.device);
  const Scoring scoring = Scorings(params.problem, context).of(Pass::forward, plan.variant);
  run_forward({.scoring = scoring, .grid = plan.grid, .packing = plan.packing}, params, context,
              [&](const ForwardArgs& args) { launch(plan.index, args, plan.grid.blocks(), context); });
}

void forward(const ForwardParams& params, const StripForwardPlan& plan, const cuda::Context& context) {
  run_forward({.scoring = Scorings(params.problem, context).with({}), .grid = plan.grid, .packing = plan.packing},
              params, context, [&](const ForwardArgs& args) { launch(plan, args, context); });
}

void backward(const BackwardParams& params, const ShortBackwardPlan& plan, const cuda::Context& context) {
  const Problem& problem = params.problem;
  const Extents elements{1, problem.heads, problem.queries, problem.keys};
  const ScoreView sums = plan.sums_grad_bias ? allocate_parts(plan.parts, elements, context) : params.grad_bias;
  const int group = problem.group();
  const auto partial = group > 1 ? prepare::allocate_partial_grads(params, group, context) : prepare::PartialGrads{};
  launch({.params = params,
          .plan = plan,
          .sums = sums,
          .aligned_sums = is_aligned(sums, problem) && !problem.packing,
          .allow_tf32 = context.settings.allow_tf32,
          .partial = partial},
         context);
  if (group > 1) prepare::merge_grads(partial, params, context);
  if (plan.sums_grad_bias) {
    sum_bias_gradient(static_cast<float*>(sums.data), plan.parts, elements, params.grad_bias, context);
  }
}

void backward(const BackwardParams& params, bool resums, const cuda::Context& context) {
  const prepare::RowStats stats = prepare::compute_row_stats(
      params, {.query_tile = kStatPadding, .large_logsumexp = resums ? 0 : kLargeLogsumexp}, context);
  Scorings scorings(params.problem, context);
  if (stats.residual) recover_residuals(params.problem, stats, scorings, context);
  if (params.grad_query) query_gradient(params, stats, scorings, context);
  if (params.grad_key || params.grad_value) key_gradient(params, stats, scorings, context);
  if (params.grad_bias) bias_gradient(params, stats, scorings, context);
}

cuda::Description describe(const Problem& problem, const cuda::Device& device, const cuda::Settings&) {
  const Plan plan = plan_forward(problem, device);
  return {"portable", plan.variant.rows, plan.variant.columns, plan.grid.splits};
}

}  // namespace sdpa_memeff::portable
