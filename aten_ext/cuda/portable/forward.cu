// The forward kernel. A block owns a tile of queries and one slice of their output, and walks over the keys.
#include "cuda/passes/row_stats.cuh"
#include "cuda/portable/forward_epilogue.cuh"
#include "cuda/portable/pipeline.cuh"

namespace sdpa_memeff::portable {
namespace {

template <class C>
SDPA_DEVICE QueryBlock<C> forward_block(const ForwardArgs& args, const Place& place) {
  const Problem& problem = args.scoring.problem;
  const int blocks_per_group = args.grid.heads / problem.key_heads;
  const int in_group = place.head % blocks_per_group * args.gqa.heads;
  const PackGqa gqa{smaller(args.gqa.heads, problem.group() - in_group), args.gqa.shift};
  return {problem,    place.batch, place.head / blocks_per_group * problem.group() + in_group,
          place.tile, place.slice, gqa};
}

// Whether the backward pass is owed the low part of this row's logsumexp.
template <class C>
SDPA_DEVICE bool needs_lse_low(const ForwardArgs& args, const QueryBlock<C>& block, int row) {
  return block.has(row) && fabsf(stat_of(args.stats.logsumexp, block, row)) > args.stats.large_logsumexp;
}

template <class C>
SDPA_DEVICE void store_lse_low(const ForwardArgs& args, const QueryBlock<C>& block, const RowTotal (&totals)[2],
                               int strip) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = block.own_row(half, strip);
    if (tile::lane_column() != 0 || !needs_lse_low(args, block, row)) continue;
    stat_of(args.stats.lse_low, block, row) = low_part(stat_of(args.stats.logsumexp, block, row), totals[half],
                                                       args.scoring.problem, block.batch, block.head(row));
  }
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocks) forward_kernel(const __grid_constant__ ForwardArgs args) {
  ptx::wait_for_previous_kernel();
  const bool refines_lse = args.epilogue == plan::Epilogue::lse_low;
  if (refines_lse && !passes::any_large(args.stats)) return;
  const Problem& problem = args.scoring.problem;
  const Place place(args.grid, args.scoring.work, /*of_queries=*/true);
  if (!place.has_work()) return;
  const QueryBlock<C> located = forward_block<C>(args, place);
  const QueryBlock<C>& block = park<C>(located);
  if (args.logsumexp && place.tile == 0 && block.slice == 0) pad_logsumexp(args, block);
  if (!block.has(0)) return;
  if (refines_lse && !__syncthreads_or(needs_lse_low(args, block, threadIdx.x * C::kStrips / 2))) return;

  const auto queries = [&] { return block.own_rows(problem.query, problem.head_dim); };
  const auto keys = [&](int tile) { return block.cached_rows(problem, problem.key, tile, problem.head_dim); };
  const auto values = [&](int tile) {
    return block.cached_rows(problem, problem.value, tile, problem.value_dim).from(0, block.first_channel());
  };
  const bool has_rows = block.warp_has_rows();

  Pipeline<C> pipeline(has_rows, args.scoring.arithmetic);
  tile::OnlineSoftmax<C::kType> softmax[C::kStrips];
  Strips<C, C::kSlice> out{};
  const float scale = args.scoring.late_scale;

  auto walk = block.walk(args.scoring, place.split, args.grid.splits);
  Visit<int> visit = walk.next();
  if (visit) {
    pipeline.template hold<kQueryKey>(queries());
    pipeline.template fetch_contract<kQueryKey>(queries(), keys(visit.index));
  }
  while (visit) {
    const int key_tile = visit.index;
    ScoreTile<C> score_tiles[C::kStrips];
#pragma unroll
    for (int strip = 0; strip < C::kStrips; ++strip)
      score_tiles[strip] = {args.scoring, block.strip(strip), key_tile, visit};
    auto scores = pipeline.template contract<kQueryKey>(
        queries(), keys(key_tile), [&] { pipeline.template fetch_accumulate<kGradValue>(values(key_tile)); });

    if (has_rows) {
#pragma unroll
      for (int strip = 0; strip < C::kStrips; ++strip) {
        score_tiles[strip].finish(scores[strip], args.scoring, block.strip(strip));
        softmax[strip].step(scores[strip], scale);
        softmax[strip].rescale(out[strip]);
        block.drop(scores[strip], problem, key_tile, strip);
      }
    }

    visit = walk.next();
    pipeline.template accumulate<kGradValue>(out, as_weights<C::kType>(scores), values(key_tile), [&] {
      if (visit) pipeline.template fetch_contract<kQueryKey>(queries(), keys(visit.index));
    });
  }

  if (!has_rows) return;
#pragma unroll
  for (int strip = 0; strip < C::kStrips; ++strip) {
    const RowTotal totals[2] = {softmax[strip].total(0, scale), softmax[strip].total(1, scale)};
    if (refines_lse) {
      store_lse_low(args, block, totals, strip);
    } else {
      store_results(args, place.split, block, out[strip], totals, strip);
    }
  }
}

}  // namespace

void launch(int variant, const ForwardArgs& args, int64_t blocks, const cuda::Context& context) {
  with_config<Pass::forward>(variant, args.scoring.problem.dtype, [&]<class C>() {
    cuda::launch_early<forward_kernel<C>>({blocks, C::kThreads, C::kSharedBytes}, args, context);
  });
}

}  // namespace sdpa_memeff::portable
