// Finds the tiles of a bias that are all zeros, all -inf, or so far below the rest of their rows that they weigh
// nothing.
#include "cuda/passes/score_bound.cuh"
#include "cuda/passes/summary.h"
#include "cuda/passes/tile_grid.cuh"

namespace sdpa_memeff::passes {
namespace {

using tile::TileState;

using tile::kBelow1e30;
using tile::kBelow8192;

// A key is dominant if its row sees it, and its bias is above this. Beside one, a key at or below -1e30 weighs exactly
// 0 unless scores come near 1e30 themselves, and so does one at or below -8192 while they stay within kScoreBound. A
// row without a dominant key, such as one of finfo.min throughout, needs all its keys.
constexpr float kDominant = -1024.f;
static_assert(kBelow8192 - kDominant + 2 * kScoreBound < -104.f, "exp() must round to 0, even among fp32's subnormals");

constexpr int kMostRows = 192;
constexpr int kRowWords = kMostRows / 32;  // For each tile: which of its rows have a dominant key in it.

struct BiasArgs {
  TileGrid grid;
  tile::TileSummary summary;
  Sequence sequence;
  LowTiles* low;  // Absent unless the band alone decides whether a key is seen, and no slope can lower it.
  int* counter;
};

struct Shared {
  uint32_t unsettled;
  unsigned char has_dominant[kMostRows];
};

struct Seen {
  bool nonzero = false;
  float highest = -INFINITY;  // A NaN counts as +inf.
};

SDPA_DEVICE bool sees(const BiasArgs& args, const TileGrid::Tile& tile, int row, Range columns) {
  const Range keys = args.sequence.keys_seen_by(tile.first_query + row);
  return tile.first_key + columns.begin >= keys.begin && tile.first_key + columns.end <= keys.end;
}

// Notes what these entries are, and marks their row if one is dominant.
template <int kCount>
SDPA_DEVICE void inspect(const BiasArgs& args, const TileGrid::Tile& tile, int row, int column,
                         const float (&entries)[kCount], Seen& seen, unsigned char* has_dominant) {
  float highest = -INFINITY;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    seen.nonzero |= entries[i] != 0.f;
    highest = fmaxf(highest, fminf(entries[i], INFINITY));
  }
  seen.highest = fmaxf(seen.highest, highest);
  if (highest > kDominant && sees(args, tile, row, {column, column + kCount})) has_dominant[row] = 1;
}

template <DType kType>
SDPA_DEVICE const tile::Element<kType>* corner_of(const BiasArgs& args, const TileGrid::Tile& tile) {
  return static_cast<const tile::Element<kType>*>(args.grid.view.data) + tile.offset;
}

// In an ordinary bias the first entry settles the matter, and the rest of the tile need not be read.
template <DType kType>
SDPA_DEVICE bool settle_unread(const BiasArgs& args, int64_t index) {
  const TileGrid::Tile tile = args.grid.tile(index);
  const float first = tile::load_element<kType>(corner_of<kType>(args, tile));
  if (first == 0.f || !(first > kBelow8192)) return false;
  args.summary.states[index] = TileState::partial;
  const int rows = args.grid.view.query_stride ? tile.rows : 1;
#pragma unroll
  for (int word = 0; word < kRowWords; ++word) {  // Only the rows that do not exist need no dominant key.
    args.summary.bits[index * kRowWords + word] = static_cast<uint32_t>(~uint64_t{0} << clamp(rows - 32 * word, 0, 32));
  }
  return true;
}

// The whole block calls this.
template <DType kType>
SDPA_DEVICE void read_tile(const BiasArgs& args, int64_t index, unsigned char* has_dominant) {
  using Chunk = tile::Chunk<kType>;
  const ScoreView& view = args.grid.view;
  const TileGrid::Tile tile = args.grid.tile(index);
  const auto* corner = corner_of<kType>(args, tile);
  const int rows = view.query_stride ? tile.rows : 1;
  for (int row = threadIdx.x; row < kMostRows; row += kThreads) has_dominant[row] = row >= rows;
  __syncthreads();

  Seen seen;
  constexpr int kLanes = 16;
  const int whole = tile.columns / Chunk::kCount * Chunk::kCount;
  for (int column = threadIdx.x % kLanes * Chunk::kCount; column < whole; column += kLanes * Chunk::kCount) {
#pragma unroll 8
    for (int row = threadIdx.x / kLanes; row < rows; row += kThreads / kLanes) {
      inspect(args, tile, row, column, Chunk::load(corner + row * view.query_stride + column).values, seen,
              has_dominant);
    }
  }
  for (int row = threadIdx.x; row < rows; row += kThreads) {
    for (int column = whole; column < tile.columns; ++column) {
      const float entry[] = {tile::load_element<kType>(corner + row * view.query_stride + column)};
      inspect(args, tile, row, column, entry, seen, has_dominant);
    }
  }

  const auto all_at_most = [&](float limit) { return !__syncthreads_or(seen.highest > limit); };
  const TileState state = !__syncthreads_or(seen.nonzero)                   ? TileState::full
                          : !all_at_most(args.low ? kBelow8192 : -INFINITY) ? TileState::partial
                          : !all_at_most(kBelow1e30)                        ? TileState::below_8192
                          : !all_at_most(-INFINITY)                         ? TileState::below_1e30
                                                                            : TileState::empty;
  if (threadIdx.x == 0) args.summary.states[index] = state;
  for (int row = threadIdx.x; row < kMostRows; row += kThreads) {
    const uint32_t word = __ballot_sync(tile::kAllLanes, has_dominant[row]);
    if (row % 32 == 0) args.summary.bits[index * kRowWords + row / 32] = word;
  }
}

// A block has up to 32 tiles, spread over the bias. Its first warp tries to settle them unread, all at once.
template <DType kType>
__global__ void __launch_bounds__(kThreads) summarize_bias_kernel(const __grid_constant__ BiasArgs args) {
  begin_pass();
  clear_once(args.counter);
  if (args.low && thread_in_grid() == 0) *args.low = {};
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared_memory());
  const auto index = [](int n) { return blockIdx.x + int64_t{n} * gridDim.x; };
  if (threadIdx.x < 32) {
    const bool unsettled = index(threadIdx.x) < args.grid.tiles() && !settle_unread<kType>(args, index(threadIdx.x));
    const uint32_t lanes = __ballot_sync(tile::kAllLanes, unsettled);
    if (threadIdx.x == 0) shared.unsettled = lanes;
  }
  __syncthreads();
  for (uint32_t left = shared.unsettled; left; left &= left - 1)
    read_tile<kType>(args, index(__ffs(left) - 1), shared.has_dominant);
}

// Lets very negative tiles be skipped only where all their rows have dominant keys. A warp takes a row of tiles.
template <DType kType>
__global__ void __launch_bounds__(kThreads) find_dominant_keys_kernel(const __grid_constant__ BiasArgs args) {
  begin_pass();
  if (warp_in_grid() >= args.grid.tile_rows()) return;
  const int64_t first = warp_in_grid() * args.grid.key_tiles, end = first + args.grid.key_tiles;

  uint32_t has_dominant[kRowWords] = {};
  bool needed = false;
  for (int64_t index = first + tile::lane_index(); index < end; index += 32) {
    needed |=
        args.summary.states[index] == TileState::below_1e30 || args.summary.states[index] == TileState::below_8192;
#pragma unroll
    for (int word = 0; word < kRowWords; ++word) has_dominant[word] |= args.summary.bits[index * kRowWords + word];
  }
  if (!__any_sync(tile::kAllLanes, needed)) return;

  uint32_t lacking = 0;  // Bit w: row 32 * w + lane has no dominant key yet.
#pragma unroll
  for (int word = 0; word < kRowWords; ++word) {
    lacking |= (~__reduce_or_sync(tile::kAllLanes, has_dominant[word]) >> tile::lane_index() & 1) << word;
  }
  // Tiles that were settled unread may hold the missing ones. Their first columns will do.
  for (int64_t index = first; index < end && __any_sync(tile::kAllLanes, lacking); ++index) {
    if (args.summary.states[index] != TileState::partial) continue;
    const TileGrid::Tile tile = args.grid.tile(index);
    const auto* corner = corner_of<kType>(args, tile);
#pragma unroll
    for (int word = 0; word < kRowWords; ++word) {
      const int row = 32 * word + tile::lane_index();
      if (!(lacking >> word & 1) || !sees(args, tile, row, {0, 1})) continue;
      if (tile::load_element<kType>(corner + row * args.grid.view.query_stride) > kDominant) lacking &= ~(1u << word);
    }
  }

  const bool all_dominated = !__any_sync(tile::kAllLanes, lacking);
  int low_tiles = 0;
  for (int64_t index = first + tile::lane_index(); index < end; index += 32) {
    TileState& state = args.summary.states[index];
    if (state == TileState::below_1e30) state = all_dominated ? TileState::empty : TileState::partial;
    if (state == TileState::below_8192 && !all_dominated) state = TileState::partial;
    low_tiles += state == TileState::below_8192;
  }
  low_tiles = __reduce_add_sync(tile::kAllLanes, low_tiles);
  if (low_tiles && tile::lane_index() == 0) atomicAdd(&args.low->count, low_tiles);
}

}  // namespace

tile::TileSummary summarize_bias(const Problem& problem, tile::TileShape shape, float scores_per_row,
                                 const cuda::Context& context, int* counter) {
  const ScoreView& bias = problem.bias;
  const TileGrid grid = TileGrid::over(bias, problem, shape);
  const bool rows_differ_by_band = problem.band.bounded() && !bias.query_stride;
  const bool finds_dominant_keys =
      !problem.mask && !problem.varlen && !problem.ranges && !problem.score.alibi && !rows_differ_by_band;
  const BiasArgs args{grid, grid.allocate_summary(kRowWords, context),
                      find_sequence({}, problem.band, problem.queries, problem.keys, 0),
                      finds_dominant_keys ? context.scratch<LowTiles>(1) : nullptr, counter};
  const int64_t blocks =
      clamp<int64_t>(16 * context.device.multiprocessors, ceil_div<int64_t>(grid.tiles(), 32), grid.tiles());
  with_dtype(bias.dtype, [&]<DType kType>() {
    cuda::launch_early<summarize_bias_kernel<kType>>({blocks, kThreads, sizeof(Shared)}, args, context);
    if (finds_dominant_keys)
      cuda::launch_early<find_dominant_keys_kernel<kType>>(for_warps(grid.tile_rows()), args, context);
  });
  if (finds_dominant_keys)
    visit_low_tiles_unless_bounded(problem, grid, args.summary, args.low, scores_per_row, context);
  return args.summary;
}

}  // namespace sdpa_memeff::passes
