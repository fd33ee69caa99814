// The kernel for the bias's gradient. A block owns a tile of it, and walks over the tiles of scores that the bias's
// broadcasting maps there: just one, if the bias has full size.
#include "cuda/portable/gradient.cuh"
#include "cuda/portable/pipeline.cuh"

namespace sdpa_memeff::portable {
namespace {

struct TilePosition {
  int batch = 0;
  int head = 0;
  int query_tile = 0;
  int key_tile = 0;

  // The tile that comes `number` after this one, in a box of these extents that starts here.
  SDPA_DEVICE TilePosition plus(uint64_t number, const Extents& extents) const {
    passes::Digits digits{number};
    TilePosition result = *this;
    result.key_tile += digits.take(extents.keys);
    result.query_tile += digits.take(extents.queries);
    result.head += digits.take(extents.heads);
    result.batch += static_cast<int>(digits.rest);
    return result;
  }
};

// Leaves each row's sum in its first column.
template <int kKeys>
SDPA_DEVICE void sum_over_keys(tile::Accumulator<kKeys>& sums) {
  float rows[2] = {};
#pragma unroll
  for (int i = 0; i < sums.kCount; ++i) rows[tile::half_of(i)] += sums[i];
  sums[0] = tile::quad_sum(rows[0]);
  sums[2] = tile::quad_sum(rows[1]);
}

// Leaves each column's sum over the warp's strip in its first row.
template <int kKeys>
SDPA_DEVICE void sum_over_queries(tile::Accumulator<kKeys>& sums) {
#pragma unroll
  for (int i = 0; i < sums.kCount; ++i) {
    if (tile::half_of(i) == 1) continue;
    sums[i] += sums[i + 2];
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) sums[i] += __shfl_xor_sync(tile::kAllLanes, sums[i], distance);
  }
}

template <class C>
SDPA_DEVICE void store_sums(tile::Accumulator<C::kColumns>& sums, const BiasGradientArgs& args, TilePosition owned,
                            int split) {
  const Problem& problem = args.scoring.problem;
  const Extents& elements = args.plan.elements;
  const bool sums_queries = elements.queries < problem.queries;
  if (elements.keys < problem.keys) sum_over_keys(sums);
  if (sums_queries) sum_over_queries(sums);

  const int part = sums_queries ? split * (C::kRows / 16) + warp_row() / 16 : split;
  const int first_key = owned.key_tile * C::kColumns, columns = elements.keys - first_key;
  int64_t offsets[2];  // Negative for a row that does not exist.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = owned.query_tile * C::kRows + row_in_block(half) - (sums_queries ? warp_row() : 0);
    offsets[half] = query < elements.queries
                        ? part * args.part_stride + args.sums.offset(owned.batch, owned.head, query, first_key)
                        : -1;
  }

  tile::store_scores<C::kType>(sums, args.sums, offsets, columns, args.aligned_sums && columns >= C::kColumns);
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocks)
    bias_gradient_kernel(const __grid_constant__ BiasGradientArgs args) {
  static_assert(C::kStrips == 1);
  ptx::wait_for_previous_kernel();
  const Problem& problem = args.scoring.problem;
  passes::Digits digits{blockIdx.x};
  const int split = digits.take(args.plan.splits);
  const TilePosition owned = TilePosition().plus(digits.rest, args.plan.owned);

  const auto block_at = [&](TilePosition at) { return QueryBlock<C>(problem, at.batch, at.head, at.query_tile); };
  const float keep_scale = problem.dropout.checked_keep_scale();

  Pipeline<C> pipeline(true, args.scoring.arithmetic);
  tile::Accumulator<C::kColumns> sums;
  sums.clear();

  Walk walk(int64_t{split}, args.plan.summed.count(), args.plan.splits, [&](int64_t index) {
    const TilePosition at = owned.plus(index, args.plan.summed);
    const QueryBlock<C> block = block_at(at);
    const bool in_band = block.has(0) && block.key_tiles().begin <= at.key_tile && at.key_tile < block.key_tiles().end;
    return in_band ? block.look_at(args.scoring, at.key_tile) : Look{tile::TileState::empty};
  });
  Visit<int64_t> visit;
  TilePosition upcoming;
  const auto fetch_upcoming = [&] {
    visit = walk.next();
    if (!visit) return;
    upcoming = owned.plus(visit.index, args.plan.summed);
    const QueryBlock<C> block = block_at(upcoming);
    pipeline.template fetch_contract<kGradValue>(block.own_rows(args.grad_out, problem.value_dim),
                                                 block.key_rows(problem.value, upcoming.key_tile, problem.value_dim));
  };

  fetch_upcoming();
  while (visit) {
    const QueryBlock<C> block = block_at(upcoming);
    const int key_tile = upcoming.key_tile;
    const StripStats stats(args.stats, block);
    ScoreTile<C> score_tile(args.scoring, block.strip(), key_tile, visit);

    const auto queries = block.own_rows(problem.query, problem.head_dim);
    const auto keys = block.key_rows(problem.key, key_tile, problem.head_dim);
    auto grad_weights = pipeline.template contract<kGradValue>(
        block.own_rows(args.grad_out, problem.value_dim), block.key_rows(problem.value, key_tile, problem.value_dim),
        [&] { pipeline.template fetch_contract<kQueryKey>(queries, keys); })[0];
    auto scores = pipeline.template contract<kQueryKey>(queries, keys, fetch_upcoming)[0];

    score_tile.finish(scores, args.scoring, block.strip());
    block.drop(grad_weights, problem, key_tile);
    stats.differentiate(scores, grad_weights, args.scoring.late_scale, keep_scale);
    sums.add(scores);
  }
  store_sums<C>(sums, args, owned, split);
}

}  // namespace

void launch(int variant, const BiasGradientArgs& args, int64_t blocks, const cuda::Context& context) {
  with_config<Pass::bias_gradient>(variant, args.scoring.problem.dtype, [&]<class C>() {
    cuda::launch_early<bias_gradient_kernel<C>>({blocks, C::kThreads, C::kSharedBytes}, args, context);
  });
}

}  // namespace sdpa_memeff::portable
