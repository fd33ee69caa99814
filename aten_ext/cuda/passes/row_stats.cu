#include "cuda/passes/dq_setup.cuh"

namespace sdpa_memeff::passes {
namespace {

constexpr int kRowsPerBlock = kThreads / 4;  // A quad takes a row.

struct RowStatsArgs {
  BackwardParams params;
  RowStatsRequest request;
  RowStats stats;
  int64_t chunks_to_clear;  // In each block.
};

// A single flag for the whole call would take another launch to clear.
SDPA_DEVICE void flag_share(const BackwardParams& params, float threshold, bool& flag) {
  const int64_t count = params.logsumexp.length * params.problem.batch * params.problem.heads;
  bool large = false;
#pragma unroll 4
  for (int64_t index = thread_in_grid(); index < count; index += RowStats::kShares * kThreads) {
    const float size = fabsf(params.logsumexp.data[index]);
    large |= size > threshold && size < INFINITY;  // Which is padding, or a row that sees no key.
  }
  large = __syncthreads_or(large);
  if (threadIdx.x == 0) flag = large;
}

template <DType kType>
__global__ void __launch_bounds__(kThreads) row_stats_kernel(const __grid_constant__ RowStatsArgs args) {
  begin_pass();
  const BackwardParams& params = args.params;
  const Problem& problem = params.problem;
  const RowStats& stats = args.stats;

  if (stats.large && blockIdx.x < RowStats::kShares) flag_share(params, stats.large_logsumexp, stats.large[blockIdx.x]);
  clear_share(args.request.dq, args.chunks_to_clear);

  Digits digits = digits_of(block_from_the_end());
  const int first_query = digits.take(stats.delta.length / kRowsPerBlock) * kRowsPerBlock;
  const int query = first_query + threadIdx.x / 4;
  const int head = digits.take(problem.heads), batch = static_cast<int>(digits.rest);
  if (batch >= problem.batch) return;
  const int batch_head = batch * problem.heads + head;
  const Sequence sequence = problem.sequence(batch);

  using Element = tile::Element<kType>;
  const int row = sequence.query_start + query;
  float delta = 0.f, logsumexp = INFINITY;
  if (query < sequence.queries) {
    logsumexp = params.logsumexp.row(batch_head)[query];
    delta = quad_share_of_dot<kType>(params.out.row<Element>(batch, head, row),
                                     params.grad_out.row<Element>(batch, head, row), problem.value_dim);
  }
  set_up_row<kType>(args.request.dq, params, sequence, batch, head, query);
  delta = tile::quad_sum(delta);
  if (threadIdx.x % 4 != 0) return;
  if (params.grad_logsumexp && query < sequence.queries && logsumexp != -INFINITY) {
    delta -= params.grad_logsumexp.row(batch_head)[query];
  }
  logsumexp = subtrahend(logsumexp);
  stats.delta.row(batch_head)[query] = delta;
  stats.logsumexp.row(batch_head)[query] = args.request.in_log2 ? logsumexp * kLog2e : logsumexp;
  if (stats.lse_low) stats.lse_low.row(batch_head)[query] = 0.f;
}

}  // namespace

RowStats compute_row_stats(const BackwardParams& params, const RowStatsRequest& request, const cuda::Context& context) {
  const Problem& problem = params.problem;
  const int64_t length = round_up(problem.queries, request.query_tile), rows = length * problem.batch * problem.heads;
  const int64_t zeroed_floats = request.dq.zeroed_bytes / sizeof(float);

  float* planes = context.scratch<float>(2 * rows + (problem.bias ? rows + RowStats::kShares / 4 : 0));
  RowStats stats{
      .logsumexp = {planes, length}, .delta = {planes + rows, length}, .large_logsumexp = request.large_logsumexp};
  if (problem.bias) {
    stats.lse_low = {planes + 2 * rows, length};
    stats.large = reinterpret_cast<bool*>(planes + 3 * rows);
  }

  const int64_t blocks_to_clear =
      smaller<int64_t>(zeroed_floats / (32 * kThreads), 16 * context.device.multiprocessors);
  const int64_t blocks =
      larger<int64_t>(larger(rows / kRowsPerBlock, blocks_to_clear), problem.bias ? RowStats::kShares : 0);
  const int64_t chunks_to_clear = round_up<int64_t>(ceil_div(zeroed_floats / 4, blocks), 32);
  with_dtype(problem.dtype, [&]<DType kType>() {
    cuda::launch_early<row_stats_kernel<kType>>({blocks, kThreads},
                                                RowStatsArgs{params, request, stats, chunks_to_clear}, context);
  });
  return stats;
}

}  // namespace sdpa_memeff::passes
