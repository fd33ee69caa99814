// The distinct tiles of a mask or a bias. A summary pass has one block for each.
#pragma once

#include "core/params.h"
#include "cuda/passes/pass.cuh"
#include "cuda/tile/summary.h"

namespace sdpa_memeff::passes {

struct TileGrid {
  ScoreView view;
  tile::TileShape shape;
  int queries;
  int keys;
  int batch;  // These four are 1 where the view is broadcast.
  int heads;
  int query_tiles;
  int key_tiles;

  static TileGrid over(const ScoreView& view, const Problem& problem, tile::TileShape shape) {
    return {view,
            shape,
            problem.queries,
            problem.keys,
            view.batch_stride ? problem.batch : 1,
            view.head_stride ? problem.heads : 1,
            view.query_stride ? ceil_div(problem.queries, shape.queries) : 1,
            view.key_stride ? ceil_div(problem.keys, shape.keys) : 1};
  }

  SDPA_HOST_DEVICE int64_t tile_rows() const { return int64_t{batch} * heads * query_tiles; }
  SDPA_HOST_DEVICE int64_t tiles() const { return tile_rows() * key_tiles; }

  // With room for `words` 32-bit words for each tile.
  tile::TileSummary allocate_summary(int words, const cuda::Context& context) const {
    auto* bits = context.scratch<uint32_t>(tiles() * words + ceil_div<int64_t>(tiles(), 4));
    const int64_t head_size = int64_t{query_tiles} * key_tiles;
    return {.states = reinterpret_cast<tile::TileState*>(bits + tiles() * words),
            .bits = bits,
            .batch_stride = batch > 1 ? heads * head_size : 0,
            .head_stride = heads > 1 ? head_size : 0,
            .query_stride = query_tiles > 1 ? key_tiles : 0,
            .key_stride = key_tiles > 1 ? 1 : 0};
  }

  struct Tile {
    int64_t offset;  // Of its first element in the view.
    int first_query;
    int first_key;
    int rows;  // That lie inside the tensor.
    int columns;
  };

  SDPA_DEVICE Tile tile(int64_t index) const {
    Digits digits = digits_of(index);
    const int first_key = digits.take(key_tiles) * shape.keys, first_query = digits.take(query_tiles) * shape.queries;
    const int head = digits.take(heads);
    return {view.offset(digits.rest, head, first_query, first_key), first_query, first_key,
            smaller(shape.queries, queries - first_query), smaller(shape.keys, keys - first_key)};
  }
};

SDPA_DEVICE void clear_once(int* counter) {
  if (counter && thread_in_grid() == 0) *counter = 0;
}

}  // namespace sdpa_memeff::passes
