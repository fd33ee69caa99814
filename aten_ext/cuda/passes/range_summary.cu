// Finds which tiles of keys each tile of queries reaches by its ranges, and for a backward pass the reverse.
#include "cuda/passes/pass.cuh"
#include "cuda/passes/summary.h"

namespace sdpa_memeff::passes {
namespace {

struct RangeArgs {
  Problem problem;
  tile::TileShape shape;
  tile::RangeSummary summary;
  int samples;  // 1 if they share their ranges.
  int query_tiles;
  int key_tiles;
};

// In both kernels a warp takes a tile of queries.
struct QueryTile {
  int index;
  int batch;

  SDPA_DEVICE explicit QueryTile(const RangeArgs& args) {
    Digits digits = digits_of(warp_in_grid());
    index = digits.take(args.query_tiles);
    batch = static_cast<int>(digits.rest);
  }
};

__global__ void __launch_bounds__(kThreads) find_reach_kernel(const __grid_constant__ RangeArgs args) {
  begin_pass();
  const int64_t key_tiles = args.summary.of_keys ? int64_t{args.samples} * args.key_tiles : 0;
  for (int64_t index = thread_in_grid(); index < key_tiles; index += int64_t{gridDim.x} * kThreads) {
    args.summary.of_keys[index] = {args.query_tiles, 0};
  }

  const QueryTile own(args);
  if (own.batch >= args.samples) return;
  const Sequence sequence = args.problem.sequence(own.batch);
  const int first = own.index * args.shape.queries, end = smaller(first + args.shape.queries, sequence.queries);
  Range any{sequence.keys, 0}, all{0, sequence.keys};
#pragma unroll 2
  for (int query = first + tile::lane_index(); query < end; query += 32) {
    const Range keys = args.problem.keys_seen_by(sequence, own.batch, query);
    if (!keys.is_empty()) any = {smaller(any.begin, keys.begin), larger(any.end, keys.end)};
    all = all & keys;
  }
  any = {__reduce_min_sync(tile::kAllLanes, any.begin), __reduce_max_sync(tile::kAllLanes, any.end)};
  all = {__reduce_max_sync(tile::kAllLanes, all.begin), __reduce_min_sync(tile::kAllLanes, all.end)};
  const int size = args.shape.keys;
  if (tile::lane_index() > 0) return;
  args.summary.reach(own.batch, own.index) = {
      tiles_of(any, size), all.is_empty() ? Range{0, 0} : Range{ceil_div(all.begin, size), all.end / size}};
}

__global__ void __launch_bounds__(kThreads) find_visitors_kernel(const __grid_constant__ RangeArgs args) {
  begin_pass();
  const QueryTile own(args);
  if (own.batch >= args.samples) return;
  const Range key_tiles = args.summary.reach(own.batch, own.index).any;
  for (int key_tile = key_tiles.begin + tile::lane_index(); key_tile < key_tiles.end; key_tile += 32) {
    Range& visitors = args.summary.visitors(own.batch, key_tile);
    atomicMin(&visitors.begin, own.index);
    atomicMax(&visitors.end, own.index + 1);
  }
}

}  // namespace

tile::RangeSummary summarize_ranges(const Problem& problem, tile::TileShape shape, const cuda::Context& context) {
  const bool shared = problem.ranges.batch_stride == 0;
  const int samples = shared ? 1 : problem.batch;
  const int query_tiles = ceil_div(problem.queries, shape.queries), key_tiles = ceil_div(problem.keys, shape.keys);
  const tile::RangeSummary summary{
      .of_queries = context.scratch<tile::RangeSummary::Reach>(int64_t{samples} * query_tiles),
      .of_keys = shape.transposed ? context.scratch<Range>(int64_t{samples} * key_tiles) : nullptr,
      .query_stride = shared ? 0 : query_tiles,
      .key_stride = shared ? 0 : key_tiles};
  const RangeArgs args{problem, shape, summary, samples, query_tiles, key_tiles};
  const cuda::Launch launch = for_warps(int64_t{samples} * query_tiles);
  cuda::launch_early<find_reach_kernel>(launch, args, context);
  if (shape.transposed) cuda::launch_early<find_visitors_kernel>(launch, args, context);
  return summary;
}

}  // namespace sdpa_memeff::passes
