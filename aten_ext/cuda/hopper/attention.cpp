#include "cuda/hopper/attention.h"

#include <array>
#include <iterator>
#include <utility>

#include "cuda/hopper/args.h"
#include "cuda/hopper/operands.h"
#include "cuda/prepare/counter.h"
#include "cuda/prepare/scores.h"
#include "cuda/prepare/summary.h"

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
  bool summarize_bias;
  int* counter_to_clear = nullptr;
};

Inputs prepare_inputs(const Problem& problem, const Operands& operands, const InputsRequest& request,
                      const cuda::Context& context) {
  Inputs inputs{
      .query = request.whole_query ? operands.whole_query(request.query_box) : operands.query(request.query_box),
      .key = operands.key({.rows = request.shape.keys, .trimmed = request.trims_keys}),
      .value = operands.value({.rows = request.shape.keys, .trimmed = request.trims_values}),
      .next_item = request.counter_to_clear,
      .coarse = context.settings.allow_tf32,
      .pieces = operands.piece_count()};
  if (problem.bias) {
    inputs.bias = map_scores(problem.bias, problem, {problem.bias.query_stride ? request.shape.queries : 1});
  }
  int* counter = request.counter_to_clear;
  if (problem.mask)
    inputs.summaries.mask = prepare::summarize_mask(problem, request.shape, context, std::exchange(counter, nullptr));
  if (request.summarize_bias) {
    inputs.summaries.bias = prepare::summarize_bias(problem, request.shape, context, std::exchange(counter, nullptr));
  }
  if (counter) prepare::clear_counter(counter, context);
  return inputs;
}

ForwardArgs prepare_forward(const ForwardParams& params, const plan::HopperForward& plan, const Operands& operands,
                            const cuda::Context& context) {
  const plan::ForwardVariant& variant = plan::kForwardVariants[plan.variant];
  // A buffer's padding is cleared only once, so a box is trimmed only where nothing else ever writes there.
  const bool trims = !variant.streamed;
  const bool overwrites_padding = plan.stages_output && params.problem.head_dim < variant.head_dim;
  const InputsRequest request{.shape = {variant.query_tile(), variant.key_tile},
                              .query_box = {plan.rows_per_head, plan.heads_per_item, trims && !overwrites_padding},
                              .trims_keys = trims,
                              .trims_values = trims && plan.value_slices == 1,
                              .whole_query = variant.splits_queries(),
                              .summarize_bias = plan.summarize_bias,
                              .counter_to_clear = plan.schedule.dynamic ? context.scratch<int>(1) : nullptr};
  return {.inputs = prepare_inputs(params.problem, operands, request, context),
          .params = params,
          .plan = plan,
          .cuts = operands.cuts()};
}

// Runs the forward kernel again on the tiles that hold a large logsumexp. Usually there is none, and the kernel ends at
// once.
void recover_residuals(const Problem& problem, const Operands& operands, const prepare::RowStats& stats,
                       const cuda::Context& context) {
  const plan::HopperForward plan = plan::plan_hopper_replay(problem, context.device);
  ForwardArgs args = prepare_forward({.problem = problem}, plan, operands, context);
  args.params.problem.dropout = {};
  args.replay = stats;
  kLaunchForward[plan.variant](args, context);
}

// Computes the row statistics, and has that pass clear whatever the kernel adds to or counts in, except a relayed sum.
// It counts each tile's visitors from the summaries, so `args.inputs` must be ready.
void prepare_sums(BackwardArgs& args, const cuda::Context& context) {
  const BackwardParams& params = args.params;
  const Problem& problem = params.problem;
  const plan::BackwardVariant& variant = plan::kBackwardVariants[args.plan.variant];
  const int64_t batch_heads = int64_t{problem.batch} * problem.heads;
  constexpr size_t kCounterBytes = 256;

  args.grad_query_sum = prepare::grad_query_strips(problem);
  args.grad_bias_sum =
      prepare::Strips::shaped(prepare::BiasMatrices(params).count(), ceil_div(problem.keys, 16), problem.queries);
  const bool writes_dq = args.plan.direct_dq || args.plan.relays_dq;
  const size_t query_bytes = params.grad_query && !writes_dq ? args.grad_query_sum.bytes() : 0;
  const size_t bias_bytes = args.plan.bias_grad == plan::BiasGrad::reduced ? args.grad_bias_sum.bytes() : 0;
  const size_t turn_bytes = args.plan.ordered_dq ? sizeof(int) * batch_heads *
                                                       ceil_div(problem.queries, variant.query_tile) * args.plan.slices
                                                 : 0;

  args.stats = prepare::compute_row_stats(
      params,
      {.query_tile = variant.query_tile,
       .in_log2 = variant.scores == plan::Scores::plain,
       .key_tile = variant.key_tile,
       .summaries = args.inputs.summaries,
       .clears_unvisited = params.grad_query && writes_dq && args.plan.skips_tiles,
       .makes_tallies = args.plan.draws_tickets(),
       .zeroed_bytes = kCounterBytes + query_bytes + bias_bytes + round_up<size_t>(turn_bytes, 16)},
      context);
  auto* next = static_cast<char*>(args.stats.zeroed);
  const auto take = [&](size_t bytes) -> void* { return bytes ? std::exchange(next, next + bytes) : nullptr; };
  args.inputs.next_item = static_cast<int*>(take(kCounterBytes));
  args.grad_query_sum.data = args.plan.relays_dq ? context.scratch<float>(args.grad_query_sum.bytes() / sizeof(float))
                                                 : static_cast<float*>(take(query_bytes));
  args.grad_bias_sum.data = static_cast<float*>(take(bias_bytes));
  args.grad_query_turns = static_cast<int*>(take(turn_bytes));
}

}  // namespace

void forward(const ForwardParams& params, const plan::HopperForward& plan, const cuda::Context& context) {
  const Operands operands = Operands::for_forward(params, plan, context);
  ForwardArgs args = prepare_forward(params, plan, operands, context);
  if (plan.stages_output) {
    const Problem& problem = params.problem;
    args.out = make_tensor_map(params.out, {problem.batch, problem.heads, problem.queries, problem.value_dim}, {16});
  }
  if (plan.key_splits > 1) args.partial = prepare::allocate_partial_outputs(params.problem, plan.key_splits, context);
  kLaunchForward[plan.variant](args, context);
  if (plan.key_splits > 1) prepare::merge_outputs(args.partial, params, context);
}

void backward(const BackwardParams& params, const plan::HopperBackward& plan, const cuda::Context& context) {
  const Problem& problem = params.problem;
  const plan::BackwardVariant& variant = plan::kBackwardVariants[plan.variant];
  BackwardArgs args{.params = params, .plan = plan};
  const Operands operands = Operands::for_backward(params, context);
  const Box query_box{.rows = variant.query_tile, .trimmed = !variant.streamed()};
  args.inputs = prepare_inputs(problem, operands,
                               {.shape = {variant.query_tile, variant.key_tile, true},
                                .query_box = query_box,
                                .trims_keys = query_box.trimmed,
                                .trims_values = query_box.trimmed,
                                .summarize_bias = plan.summarize_bias},
                               context);
  args.grad_out = operands.grad_out(query_box);
  prepare_sums(args, context);
  if (problem.bias) recover_residuals(problem, operands, args.stats, context);
  if (plan.bias_grad == plan::BiasGrad::stored) {
    if (plan.skips_tiles) prepare::clear_scores(params.grad_bias, problem, context);
    if (variant.stages_bias()) args.grad_bias = map_scores(params.grad_bias, problem, {variant.query_tile});
  }
  if (plan.owns_streams) args.own_grad_query = context.scratch<float>(plan.schedule.blocks * plan.own_sum_floats);
  if (plan.splits() > 1) args.partial = prepare::allocate_partial_grads(params, plan.splits(), context);

  kLaunchBackward[plan.variant](args, context);

  if (plan.splits() > 1) prepare::merge_grads(args.partial, params, context);
  if (args.grad_query_sum && !plan.relays_dq) prepare::store_grad_query(args.grad_query_sum, params, context);
  if (args.grad_bias_sum) prepare::store_grad_bias(args.grad_bias_sum, params, context);
}

}  // namespace sdpa_memeff::hopper
