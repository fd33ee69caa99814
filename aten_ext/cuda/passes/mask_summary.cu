// Reads a mask once, at any alignment, and packs its partial tiles to the bits that the kernels' threads want.
#include "cuda/passes/mask_reader.cuh"
#include "cuda/passes/summary.h"
#include "cuda/passes/tile_grid.cuh"

namespace sdpa_memeff::passes {
namespace {

constexpr int kMostRows = 192;

// A tile as plain bits, 128 to a row.
union PlainBits {
  uint16_t chunks[kMostRows][8];
  uint32_t words[kMostRows][4];
};

struct MaskArgs {
  TileGrid grid;
  tile::TileSummary summary;
  MaskSpan span;
  int* counter;
};

struct Seen {
  bool visible = false;
  bool hidden = false;
};

// Some 64 KB must be in flight on each multiprocessor to reach memory speed, hence the batches of loads.
template <class Reader>
SDPA_DEVICE void read_rows(const ScoreView& view, const TileGrid::Tile& tile, Range rows, PlainBits& plain,
                           Seen& seen) {
  constexpr int kBatch = std::is_same_v<Reader, BytewiseReader> ? 1 : 4;  // That one has 16 loads of its own.
  const int lanes = tile.columns > 4 * kChunk ? 8 : 4, step = kThreads / lanes;
  const int chunk = threadIdx.x & (lanes - 1), count = smaller(tile.columns - chunk * kChunk, kChunk);
  constexpr bool kOfBits = std::is_same_v<Reader, BitsReader>;
  const auto* data = static_cast<const unsigned char*>(view.data);
  const auto* first = kOfBits ? data + 4 * (tile.offset - tile.first_key) + (tile.first_key + chunk * kChunk) / 8
                              : data + tile.offset + chunk * kChunk * view.key_stride;
  const int64_t row_bytes = view.query_stride * (kOfBits ? 4 : 1);
  if (count <= 0) return;
  const uint32_t inside = (1u << count) - 1;
  for (int row = rows.begin + threadIdx.x / lanes; row < rows.end; row += kBatch * step) {
    Reader readers[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (row + i * step < rows.end) readers[i].load(first + (row + i * step) * row_bytes, count, view.key_stride);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (row + i * step >= rows.end) break;
      const uint32_t bits = readers[i].bits() & inside;
      plain.chunks[row + i * step][chunk] = bits;
      seen.visible |= bits != 0;
      seen.hidden |= bits != inside;
    }
  }
}

SDPA_DEVICE Seen read_tile(const MaskArgs& args, const TileGrid::Tile& tile, int rows, PlainBits& plain) {
  const ScoreView& view = args.grid.view;
  Seen seen;
  if (view.dtype == DType::bits) {
    read_rows<BitsReader>(view, tile, {0, rows}, plain, seen);
    return seen;
  }

  const unsigned char* first = args.span.begin + tile.offset;
  const bool aligned = (reinterpret_cast<uintptr_t>(first) | view.query_stride) % kChunk == 0;
  const auto contained = [&](int row) {
    return args.span.covers(first + row * view.query_stride, tile.columns, aligned);
  };
  Range fast{0, view.key_stride == 1 ? rows : 0};
  while (fast.begin < fast.end && !contained(fast.begin)) ++fast.begin;
  while (fast.begin < fast.end && !contained(fast.end - 1)) --fast.end;

  if (aligned) {
    read_rows<AlignedReader>(view, tile, fast, plain, seen);
  } else {
    read_rows<ShiftedReader>(view, tile, fast, plain, seen);
  }
  if (fast.begin > 0) read_rows<BytewiseReader>(view, tile, {0, fast.begin}, plain, seen);
  if (fast.end < rows) read_rows<BytewiseReader>(view, tile, {fast.end, rows}, plain, seen);
  return seen;
}

// For each query, lane t of a quad wants keys 2t and 2t + 1 of every 8.
SDPA_DEVICE void write_by_query(const PlainBits& plain, int rows, int tile_rows, uint32_t* to) {
  for (int index = threadIdx.x; index < 4 * tile_rows; index += kThreads) {
    uint32_t bits = 0;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const uint32_t pairs = plain.words[smaller(index / 4, rows - 1)][word] >> 2 * (index % 4) & 0x03030303;
      bits |= pairs * 0x01041040 >> 24 << 8 * word;  // Gathers the four pairs in the top byte.
    }
    to[index] = bits;
  }
}

// Afterwards, bit b of lane l is what bit l of lane b was.
SDPA_DEVICE uint32_t transpose_bits(uint32_t bits) {
  uint32_t low = 0x0000ffff;
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2, low ^= low << distance) {
    const uint32_t other = __shfl_xor_sync(tile::kAllLanes, bits, distance);
    bits = tile::lane_index() & distance ? (bits & ~low) | (other >> distance & low)
                                         : (bits & low) | (other & low) << distance;
  }
  return bits;
}

// For each key, lane t of a quad wants queries 2t and 2t + 1 of every 8. Warp t makes those words.
SDPA_DEVICE void write_by_key(const PlainBits& plain, int rows, int tile_keys, uint32_t* to) {
  static_assert(kWarps == 4, "one warp for each lane of a quad");
  const int lane = tile::lane_index(), t = threadIdx.x / 32;
  const int row = smaller(lane / 2 * 8 + 2 * t + lane % 2, rows - 1);
  for (int key = lane; key - lane < tile_keys; key += 32) {
    const uint32_t bits = transpose_bits(plain.words[row][key / 32]);
    if (key < tile_keys) to[4 * key + t] = bits;
  }
}

__global__ void __launch_bounds__(kThreads) summarize_mask_kernel(const __grid_constant__ MaskArgs args) {
  begin_pass();
  clear_once(args.counter);
  PlainBits& plain = *reinterpret_cast<PlainBits*>(ptx::dynamic_shared_memory());
  const tile::TileShape& shape = args.grid.shape;
  const TileGrid::Tile tile = args.grid.tile(blockIdx.x);
  const int rows = args.grid.view.query_stride ? tile.rows : 1;

  const Seen seen = read_tile(args, tile, rows, plain);
  const bool visible = __syncthreads_or(seen.visible), hidden = __syncthreads_or(seen.hidden);
  using tile::TileState;
  if (threadIdx.x == 0)
    args.summary.states[blockIdx.x] = !visible ? TileState::empty : hidden ? TileState::partial : TileState::full;
  if (!visible || !hidden) return;

  uint32_t* bits = args.summary.bits + int64_t{blockIdx.x} * shape.words();
  if (shape.transposed) {
    write_by_key(plain, rows, shape.keys, bits);
  } else {
    write_by_query(plain, rows, shape.queries, bits);
  }
}

}  // namespace

tile::TileSummary summarize_mask(const Problem& problem, tile::TileShape shape, const cuda::Context& context,
                                 int* counter) {
  const ScoreView& mask = problem.mask;
  const TileGrid grid = TileGrid::over(mask, problem, shape);
  const MaskArgs args{grid, grid.allocate_summary(shape.words(), context),
                      MaskSpan::of(mask, problem.batch, problem.heads, problem.queries, problem.keys), counter};
  cuda::launch_early<summarize_mask_kernel>({grid.tiles(), kThreads, sizeof(PlainBits)}, args, context);
  return args.summary;
}

}  // namespace sdpa_memeff::passes
