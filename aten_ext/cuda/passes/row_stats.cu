#include "cuda/passes/dq_setup.cuh"
#include "cuda/passes/sequences.cuh"

namespace sdpa_memeff::passes {
namespace {

constexpr int kRowsPerBlock = kThreads / 4;  // A quad takes a row.
constexpr int kResidentBlocks = 10;  // No more, which leaves a thread the registers to start its loads together.

struct RowStatsArgs {
  BackwardParams params;
  RowStatsRequest request;
  RowStats stats;
  int64_t chunks_to_clear;  // In each block.
};

// A single flag for the whole call would take another launch to clear.
SDPA_DEVICE void flag_share(const BackwardParams& params, float threshold, bool& flag) {
  const int samples = params.logsumexp.is_packed() ? 1 : params.problem.batch;
  const int64_t count = int64_t{params.logsumexp.length} * samples * params.problem.heads;
  bool large = false;
#pragma unroll 4
  for (int64_t index = thread_in_grid(); index < count; index += RowStats::kShares * kThreads) {
    large |= is_large(params.logsumexp.data[index], threshold);
  }
  large = __syncthreads_or(large);
  if (threadIdx.x == 0) flag = large;
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    row_stats_kernel(const __grid_constant__ RowStatsArgs args) {
  begin_pass();
  const BackwardParams& params = args.params;
  const Problem& problem = params.problem;
  const RowStats& stats = args.stats;

  if (stats.large && blockIdx.x < RowStats::kShares) flag_share(params, stats.large_logsumexp, stats.large[blockIdx.x]);
  clear_share(args.request.dq, args.chunks_to_clear);

  Digits digits = digits_of(block_from_the_end());
  int query = digits.take(stats.delta.length / kRowsPerBlock) * kRowsPerBlock + threadIdx.x / 4;
  const int head = digits.take(problem.heads), tile_rows = args.request.query_tile;
  int batch = static_cast<int>(digits.rest);
  if (batch >= (problem.varlen ? 1 : problem.batch)) return;
  if (problem.varlen) {
    const TileOwner owner = TileOwner::of(query / tile_rows, tile_rows, problem);
    batch = owner.batch;
    query = owner.tile * tile_rows + query % tile_rows;
  }
  const Sequence sequence = problem.sequence(batch);
  if (query < 0 || (query & -tile_rows) >= sequence.queries) return;
  const auto own = [&](const StatView& view) -> float& { return view.row(batch, head, sequence.query_start)[query]; };

  using Element = tile::Element<kType>;
  const int row = sequence.query_start + query;
  float delta = 0.f, logsumexp = INFINITY;
  if (query < sequence.queries) {
    logsumexp = own(params.logsumexp);
    delta = quad_share_of_dot<kType>(params.out.row<Element>(batch, head, row),
                                     params.grad_out.row<Element>(batch, head, row), problem.value_dim);
  }
  set_up_row<kType>(args.request.dq, params, stats, sequence, batch, head, query);
  delta = tile::quad_sum(delta);
  if (threadIdx.x % 4 != 0) return;
  if (params.grad_logsumexp && query < sequence.queries && logsumexp != -INFINITY) {
    delta -= own(params.grad_logsumexp);
  }
  if (params.grad_sinks && query < sequence.queries) {
    own(params.grad_sinks) = grad_sink(problem.sinks.at(batch, head), logsumexp, delta);
  }
  if (problem.dropout.is_foreign()) delta = NAN;
  logsumexp = subtrahend(logsumexp);
  own(stats.delta) = delta;
  own(stats.logsumexp) = !args.request.in_log2 ? logsumexp : is_large(logsumexp) ? kWithheldLse : logsumexp * kLog2e;
  if (stats.lse_low) own(stats.lse_low) = 0.f;
}

}  // namespace

int64_t count_stat_tiles(const Problem& problem, int query_tile) {
  const int64_t batch = problem.batch;
  return problem.heads * (problem.varlen ? ceil_div(problem.varlen.query_rows, query_tile) + batch
                                         : ceil_div(problem.queries, query_tile) * batch);
}

RowStats compute_row_stats(const BackwardParams& params, const RowStatsRequest& request, const cuda::Context& context) {
  const Problem& problem = params.problem;
  const int tile = request.query_tile;
  const int64_t rows = count_stat_tiles(problem, tile) * tile;
  if (problem.varlen && rows / problem.heads > INT32_MAX) cuda::refuse("the call has too many packed sequences");
  const auto plane = [&](float* data) {
    return problem.varlen ? StatView{data, tile, static_cast<int>(rows / problem.heads), -tile}
                          : StatView::dense(data, problem.heads, round_up(problem.queries, tile));
  };
  const int64_t zeroed_floats = request.dq.zeroed_bytes / sizeof(float);
  const int64_t stat_floats = (problem.bias ? 3 : 2) * rows;
  const int shares = problem.bias || request.in_log2 ? RowStats::kShares : 0;

  float* planes = context.scratch<float>(stat_floats + shares / sizeof(float));
  RowStats stats{.logsumexp = plane(planes), .delta = plane(planes + rows), .large_logsumexp = request.large_logsumexp};
  if (problem.bias) {
    stats.lse_low = plane(planes + 2 * rows);
    stats.grad_sinks = params.grad_sinks;
  }
  if (shares) stats.large = reinterpret_cast<bool*>(planes + stat_floats);

  const int64_t blocks_to_clear =
      smaller<int64_t>(zeroed_floats / (32 * kThreads), 16 * context.device.multiprocessors);
  const int64_t blocks = larger<int64_t>(larger(rows / kRowsPerBlock, blocks_to_clear), shares);
  const int64_t chunks_to_clear = round_up<int64_t>(ceil_div(zeroed_floats / 4, blocks), 32);
  with_dtype(problem.dtype, [&]<DType kType>() {
    cuda::launch_early<row_stats_kernel<kType>>({blocks, kThreads},
                                                RowStatsArgs{params, request, stats, chunks_to_clear}, context);
  });
  return stats;
}

}  // namespace sdpa_memeff::passes
