#include "cuda/passes/rows.h"
#include "cuda/passes/score_bound.cuh"

namespace sdpa_memeff::passes {
namespace {

struct BoundArgs {
  RowTensor factors[2];  // Q and K.
  ScoreMod score;
  tile::TileState* states;
  int64_t tiles;
  LowTiles* low;
  double worthwhile_tiles;
};

SDPA_DEVICE void visit_low_tiles(const BoundArgs& args, int64_t first, int64_t step) {
  for (int64_t index = first; index < args.tiles; index += step) {
    if (args.states[index] == tile::TileState::below_8192) args.states[index] = tile::TileState::partial;
  }
}

// Whether the product of two such rows could give a score past the bound, in this warp's share of the rows. A quad
// takes a row.
template <DType kType>
SDPA_DEVICE bool has_long_row(const RowTensor& tensor, const ScoreMod& score) {
  const int64_t rows = int64_t{tensor.batch} * tensor.heads * tensor.rows;
  bool found = false;
#pragma unroll 2
  for (int64_t first = 8 * warp_in_grid(); first < rows; first += int64_t{8} * kWarps * gridDim.x) {
    Digits digits = digits_of(smaller(first + tile::lane_row(), rows - 1));
    const int row = digits.take(tensor.rows), head = digits.take(tensor.heads);
    const auto* start = tensor.view.row<tile::Element<kType>>(digits.rest, head, row);
    found |= !(score.bound(tile::quad_sum(quad_share_of_dot<kType>(start, start, tensor.channels))) <= kScoreBound);
  }
  return found;
}

template <DType kType>
__global__ void __launch_bounds__(kThreads) bound_scores_kernel(const __grid_constant__ BoundArgs args) {
  begin_pass();
  const int low_tiles = args.low->count;
  if (low_tiles == 0) return;
  if (low_tiles < args.worthwhile_tiles) return visit_low_tiles(args, thread_in_grid(), int64_t{gridDim.x} * kThreads);

  const bool found =
      has_long_row<kType>(args.factors[0], args.score) | has_long_row<kType>(args.factors[1], args.score);
  if (!__syncthreads_or(found)) return;
  if (__syncthreads_or(threadIdx.x == 0 && atomicExch(&args.low->revoked, 1) == 0))
    visit_low_tiles(args, threadIdx.x, kThreads);
}

}  // namespace

void visit_low_tiles_unless_bounded(const Problem& problem, const TileGrid& grid, const tile::TileSummary& summary,
                                    LowTiles* low, float scores_per_row, const cuda::Context& context) {
  const double query_rows = 1. * problem.batch * problem.heads * problem.queries;
  const double rows = query_rows + 1. * problem.batch * problem.key_heads * problem.keys;
  const double scores_per_tile = query_rows * problem.keys / grid.tiles();
  const BoundArgs args{.factors = {like_queries(problem, problem.query, problem.head_dim),
                                   like_keys(problem, problem.key, problem.head_dim)},
                       .score = problem.score,
                       .states = summary.states,
                       .tiles = grid.tiles(),
                       .low = low,
                       .worthwhile_tiles = rows * scores_per_row / scores_per_tile};
  with_dtype(problem.dtype, [&]<DType kType>() {
    cuda::launch_early<bound_scores_kernel<kType>>({8 * context.device.multiprocessors, kThreads}, args, context);
  });
}

}  // namespace sdpa_memeff::passes
