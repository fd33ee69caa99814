#include "cuda/portable/attention.h"

#include <utility>
#include <vector>

#include "cuda/portable/args.h"
#include "cuda/prepare/summary.h"

namespace sdpa_memeff::portable {
namespace {

// The tallest tile of queries that a backward kernel reads statistics for.
constexpr int kStatPadding = 128;

// Hands out a call's Scoring for each kernel. Kernels whose tiles agree share a summary.
class Scorings {
 public:
  Scorings(const Problem& problem, const cuda::Context& context) : problem_(problem), context_(context) {}

  Scoring of(Pass pass, const Variant& variant) {
    const tile::TileShape shape = pass == Pass::key_gradient ? tile::TileShape{variant.columns, variant.rows, true}
                                                             : tile::TileShape{variant.rows, variant.columns};
    return {.problem = problem_,
            .summary = summary(shape),
            .aligned_bias = problem_.bias.dtype == problem_.dtype && problem_.bias.has_aligned_rows(),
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
  ScoreView sums = params.grad_bias;
  if (plan.parts > 1) {
    const int64_t matrix = int64_t{elements.queries} * elements.keys;
    sums = {.data = context.scratch<float>(plan.parts * elements.count()),
            .dtype = DType::f32,
            .batch_stride = elements.heads * matrix,
            .head_stride = matrix,
            .query_stride = elements.keys,
            .key_stride = 1};
  }
  const BiasGradientArgs args{.scoring = scorings.of(Pass::bias_gradient, plan.variant),
                              .plan = plan,
                              .grad_out = params.grad_out,
                              .stats = stats,
                              .sums = sums,
                              .part_stride = elements.count(),
                              .aligned_sums = sums.dtype == params.problem.dtype && sums.has_aligned_rows()};
  launch(plan.index, args, plan.blocks(), context);
  if (plan.parts > 1)
    sum_bias_gradient(static_cast<float*>(sums.data), plan.parts, elements, params.grad_bias, context);
}

}  // namespace

void forward(const ForwardParams& params, const cuda::Context& context) {
  const Plan plan = plan_forward(params.problem, context.device);
  ForwardArgs args{.scoring = Scorings(params.problem, context).of(Pass::forward, plan.variant),
                   .grid = plan.grid,
                   .packing = plan.packing};
  if (plan.grid.splits > 1) {
    args.partial = prepare::allocate_partial_outputs(params.problem, plan.grid.splits, context);
  } else {
    args.out = params.out;
    args.logsumexp = params.logsumexp;
  }
  launch(plan.index, args, plan.grid.blocks(), context);
  if (plan.grid.splits > 1) prepare::merge_outputs(args.partial, params, context);
}

void backward(const BackwardParams& params, const cuda::Context& context) {
  const prepare::RowStats stats = prepare::compute_row_stats(params, {.query_tile = kStatPadding}, context);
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
