#include "cuda/hopper/run.h"

#include <array>
#include <iterator>
#include <utility>

#include "cuda/hopper/args.h"
#include "cuda/hopper/operands.h"
#include "cuda/passes/counter.h"
#include "cuda/passes/scores.h"
#include "cuda/passes/summary.h"

namespace sdpa_memeff::hopper {
namespace {

template <size_t... kVariants>
constexpr auto forward_launchers(std::index_sequence<kVariants...>) {
  return std::array{launch_forward<kVariants>...};
}

template <size_t... kVariants>
constexpr auto backward_launchers(std::index_sequence<kVariants...>) {
  return std::array{launch_backward<kVariants>...};
}

constexpr auto kLaunchForward = forward_launchers(std::make_index_sequence<std::size(plan::kForwardVariants)>());
constexpr auto kLaunchBackward = backward_launchers(std::make_index_sequence<std::size(plan::kBackwardVariants)>());

struct InputsRequest {
  tile::TileShape shape;
  Box query_box;
  bool trims_keys;
  bool trims_values;
  bool whole_query = false;
  int key_box = shape.keys;
  plan::BiasSummary bias_summary;
  plan::Listing listing;
  int* counter_to_clear = nullptr;
};

Inputs prepare_inputs(const Problem& problem, const Operands& operands, const InputsRequest& request,
                      const cuda::Context& context) {
  Inputs inputs{
      .query = request.whole_query ? operands.whole_query(request.query_box) : operands.query(request.query_box),
      .key = operands.key({.rows = request.key_box, .trimmed = request.trims_keys}),
      .value = operands.value({.rows = request.key_box, .trimmed = request.trims_values}),
      .next_item = request.counter_to_clear,
      .pieces = operands.piece_count()};
  if (problem.bias) {
    inputs.bias = map_scores(problem.bias, problem, {problem.bias.query_stride ? request.shape.queries : 1});
  }
  int* counter = request.counter_to_clear;
  if (problem.mask)
    inputs.summaries.mask = passes::summarize_mask(problem, request.shape, context, std::exchange(counter, nullptr));
  if (request.bias_summary.wanted) {
    inputs.summaries.bias = passes::summarize_bias(problem, request.shape, request.bias_summary.scores_per_row, context,
                                                   std::exchange(counter, nullptr));
  }
  if (problem.ranges) inputs.summaries.ranges = passes::summarize_ranges(problem, request.shape, context);
  if (request.listing) {
    inputs.work =
        passes::list_work(problem, request.listing, inputs.summaries.ranges, context, std::exchange(counter, nullptr));
  }
  if (counter) passes::clear_counter(counter, context);
  return inputs;
}

ForwardArgs prepare_forward(const ForwardParams& params, const plan::HopperForward& plan, const Operands& operands,
                            const cuda::Context& context) {
  const plan::ForwardVariant& variant = plan::kForwardVariants[plan.variant];
  // A buffer's padding is cleared only once, so a box is trimmed only where nothing else ever writes there.
  const bool trims = !variant.chunked;
  const bool overwrites_padding = plan.epilogue == plan::Epilogue::staged && params.problem.head_dim < variant.head_dim;
  const InputsRequest request{.shape = {variant.query_tile(), variant.key_tile},
                              .query_box = {plan.rows_per_head, plan.heads_per_item, trims && !overwrites_padding},
                              .trims_keys = trims,
                              .trims_values = trims && plan.value_slices == 1,
                              .whole_query = variant.splits_queries(),
                              .key_box = plan.page_box ? plan.page_box : variant.key_tile,
                              .bias_summary = plan.bias_summary,
                              .listing = plan.listing,
                              .counter_to_clear = plan.schedule.dynamic ? context.scratch<int>(1) : nullptr};
  return {.inputs = prepare_inputs(params.problem, operands, request, context), .params = params, .plan = plan};
}

// Runs the forward kernel again on the tiles that hold a large logsumexp. Usually there is none, and the kernel ends at
// once.
void run_refine_lse(const plan::HopperForward& plan, const Problem& problem, const Operands& operands,
                    const passes::RowStats& stats, const cuda::Context& context) {
  ForwardArgs args = prepare_forward({.problem = problem}, plan, operands, context);
  args.params.problem.dropout = {};
  args.refined = stats;
  kLaunchForward[plan.variant](args, context);
}

// Makes room for what the kernel adds to or counts in. Returns what must be done to it first, which takes the
// summaries.
passes::DqSetup allocate_sums(BackwardArgs& args, const cuda::Context& context) {
  using plan::DqMode;
  const Problem& problem = args.params.problem;
  const plan::BackwardVariant& variant = plan::kBackwardVariants[args.plan.variant];
  const DqMode dq = args.plan.dq;

  args.grad_query_sum = passes::grad_query_accum(problem);
  args.grad_bias_sum = passes::grad_bias_accum(args.params);
  const int64_t semaphores = passes::count_stat_tiles(problem, variant.query_tile) * args.plan.slices;

  // One allocation holds all that starts at zero.
  constexpr size_t kCounterBytes = 256;
  const size_t query_bytes = plan::needs_conversion(dq) ? args.grad_query_sum.bytes() : 0;
  const size_t bias_bytes = args.plan.bias_grad == plan::BiasGradMode::reduced ? args.grad_bias_sum.bytes() : 0;
  const size_t semaphore_bytes =
      plan::is_ordered(dq) ? round_up<size_t>(semaphores * sizeof(passes::DqSemaphore), 16) : 0;
  const size_t zeroed_bytes = kCounterBytes + query_bytes + bias_bytes + semaphore_bytes;
  char* const zeroed = context.scratch<char>(zeroed_bytes);
  args.inputs.next_item = reinterpret_cast<int*>(zeroed);
  args.grad_query_sum.data = reinterpret_cast<float*>(zeroed + kCounterBytes);
  args.grad_bias_sum.data = reinterpret_cast<float*>(zeroed + kCounterBytes + query_bytes);
  args.dq_semaphores = reinterpret_cast<passes::DqSemaphore*>(zeroed + zeroed_bytes - semaphore_bytes);

  if (plan::is_fused(dq))
    args.grad_query_sum.data = context.scratch<float>(args.grad_query_sum.bytes() / sizeof(float));
  if (dq == DqMode::fused) args.dq_semaphores = context.scratch<passes::DqSemaphore>(semaphores);
  if (dq == DqMode::block_sum)
    args.block_sums = context.scratch<float>(args.plan.schedule.blocks * args.plan.block_sum_floats);
  return {.shape = {variant.query_tile, variant.key_tile},
          .summaries = args.inputs.summaries,
          .semaphores = dq == DqMode::fused ? args.dq_semaphores : nullptr,
          .clears_unvisited = dq != DqMode::none && !plan::needs_conversion(dq) && args.plan.skips_tiles,
          .zeroed = zeroed,
          .zeroed_bytes = zeroed_bytes};
}

}  // namespace

void run(const plan::HopperForward& plan, const ForwardParams& params, const cuda::Context& context) {
  const Operands operands = Operands::for_forward(params, plan, context);
  ForwardArgs args = prepare_forward(params, plan, operands, context);
  if (plan.epilogue == plan::Epilogue::staged) {
    const Problem& problem = params.problem;
    args.out = make_tensor_map(params.out, {problem.batch, problem.heads, problem.queries, problem.value_dim}, {16});
  }
  if (plan.epilogue == plan::Epilogue::split_k)
    args.partial =
        passes::allocate_partial_outputs(params.problem, plan.key_splits, plan.listing, args.inputs.work, context);
  kLaunchForward[plan.variant](args, context);
  if (plan.epilogue == plan::Epilogue::split_k) passes::merge_outputs(args.partial, params, context);
}

void run(const plan::HopperBackward& plan, const std::optional<plan::HopperForward>& refine_lse,
         const BackwardParams& params, const cuda::Context& context) {
  const Problem& problem = params.problem;
  const plan::BackwardVariant& variant = plan::kBackwardVariants[plan.variant];
  BackwardArgs args{.params = params, .plan = plan};
  const Operands operands = Operands::for_backward(params, context);
  const Box query_box{.rows = variant.query_tile, .trimmed = !variant.chunked()};
  args.inputs = prepare_inputs(problem, operands,
                               {.shape = {variant.query_tile, variant.key_tile, true},
                                .query_box = query_box,
                                .trims_keys = query_box.trimmed,
                                .trims_values = query_box.trimmed,
                                .bias_summary = plan.bias_summary,
                                .listing = plan.listing},
                               context);
  args.grad_out = operands.grad_out(query_box);
  args.stats = passes::compute_row_stats(params,
                                         {.query_tile = variant.query_tile,
                                          .in_log2 = variant.features == plan::kPlain,
                                          .dq = allocate_sums(args, context)},
                                         context);
  if (refine_lse) run_refine_lse(*refine_lse, problem, operands, args.stats, context);
  if (plan.bias_grad == plan::BiasGradMode::stored) {
    if (plan.skips_tiles) passes::clear_scores(params.grad_bias, problem, context);
    if (variant.stages_bias() && problem.bias.dtype == problem.dtype)
      args.grad_bias = map_scores(params.grad_bias, problem, {variant.query_tile});
  }
  if (plan.splits() > 1) args.partial = passes::allocate_partial_grads(params, plan.splits(), context);

  kLaunchBackward[plan.variant](args, context);

  if (plan.splits() > 1) passes::merge_grads(args.partial, params, context);
  if (plan::needs_conversion(plan.dq)) passes::store_grad_query(args.grad_query_sum, params, context);
  if (plan.bias_grad == plan::BiasGradMode::reduced) passes::store_grad_bias(args.grad_bias_sum, params, context);
}

}  // namespace sdpa_memeff::hopper
