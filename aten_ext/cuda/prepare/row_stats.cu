#include "cuda/prepare/pass.cuh"
#include "cuda/prepare/row_stats.h"

namespace sdpa_memeff::prepare {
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

// The key tiles that visit a tile of queries. The whole warp must ask about the same one.
SDPA_DEVICE int count_visitors(const RowStatsRequest& request, const Sequence& sequence, int batch, int head,
                               int query_tile) {
  const Range tiles = sequence.key_tiles_seen_by(query_tile, request.query_tile, request.key_tile);
  if (!request.summaries) return tiles.end - tiles.begin;
  int visitors = 0;
  for (int key_tile = tiles.begin + tile::lane_index(); key_tile < tiles.end; key_tile += 32) {
    visitors += !request.summaries.states(batch, head, query_tile, key_tile).skipped();
  }
  return __reduce_add_sync(tile::kAllLanes, visitors);
}

template <DType kType>
__global__ void __launch_bounds__(kThreads) row_stats_kernel(const __grid_constant__ RowStatsArgs args) {
  begin_pass();
  const BackwardParams& params = args.params;
  const Problem& problem = params.problem;
  const RowStats& stats = args.stats;

  if (stats.large && blockIdx.x < RowStats::kShares) flag_share(params, stats.large_logsumexp, stats.large[blockIdx.x]);

  const int64_t first_chunk = block_from_the_end() * args.chunks_to_clear;
  const int64_t end = smaller<int64_t>(first_chunk + args.chunks_to_clear, args.request.zeroed_bytes / sizeof(uint4));
  for (int64_t chunk = first_chunk + threadIdx.x; chunk < end; chunk += kThreads) {
    static_cast<uint4*>(stats.zeroed)[chunk] = make_uint4(0, 0, 0, 0);
  }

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
  const bool owns_tally = stats.tallies && first_query % args.request.query_tile == 0 && threadIdx.x < 32;
  if (args.request.clears_unvisited || owns_tally) {
    const int visitors = count_visitors(args.request, sequence, batch, head, first_query / args.request.query_tile);
    if (owns_tally && threadIdx.x == 0) {
      stats.tallies[(batch_head * stats.delta.length + query) / args.request.query_tile] = Tally::expecting(visitors);
    }
    if (args.request.clears_unvisited && visitors == 0 && query < sequence.queries) {
      using Chunk = tile::Chunk<kType>;
      for (int channel = threadIdx.x % 4 * Chunk::kCount; channel < problem.head_dim; channel += 4 * Chunk::kCount) {
        Chunk{}.store(params.grad_query.row<Element>(batch, head, row) + channel);
      }
    }
  }
  delta = tile::quad_sum(delta);
  if (threadIdx.x % 4 != 0) return;
  if (params.grad_logsumexp && query < sequence.queries && logsumexp != -INFINITY) {
    delta -= params.grad_logsumexp.row(batch_head)[query];
  }
  logsumexp = subtrahend(logsumexp);
  stats.delta.row(batch_head)[query] = delta;
  stats.logsumexp.row(batch_head)[query] = args.request.in_log2 ? logsumexp * kLog2e : logsumexp;
  if (stats.residual) stats.residual.row(batch_head)[query] = 0.f;
}

}  // namespace

RowStats compute_row_stats(const BackwardParams& params, const RowStatsRequest& request, const cuda::Context& context) {
  const Problem& problem = params.problem;
  const int64_t length = round_up(problem.queries, request.query_tile), rows = length * problem.batch * problem.heads;
  const int64_t zeroed_floats = request.zeroed_bytes / sizeof(float);

  // One allocation, since each costs host time.
  const int64_t plane_floats = 2 * rows + (problem.bias ? rows + RowStats::kShares / 4 : 0);
  const int64_t tally_floats = request.makes_tallies ? rows / request.query_tile * sizeof(Tally) / sizeof(float) : 0;
  float* memory = context.scratch<float>(zeroed_floats + plane_floats + tally_floats);
  float* planes = memory + zeroed_floats;
  RowStats stats{.logsumexp = {planes, length},
                 .delta = {planes + rows, length},
                 .large_logsumexp = request.large_logsumexp,
                 .tallies = request.makes_tallies ? reinterpret_cast<Tally*>(planes + plane_floats) : nullptr,
                 .zeroed = memory};
  if (problem.bias) {
    stats.residual = {planes + 2 * rows, length};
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

}  // namespace sdpa_memeff::prepare
