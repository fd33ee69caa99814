// The rows of a block that owns keys, and the queries that they meet. Its strips are transposed, so they feed the
// products for dK and dV from registers.
#pragma once

#include "core/divisor.h"
#include "cuda/portable/gradient.cuh"
#include "cuda/portable/products.cuh"

namespace sdpa_memeff::portable {

// A tile of queries.
struct QueryTile {
  int head;
  int index;
};

template <class C>
struct KeyBlock {
  using Element = tile::Element<C::kType>;

  Place place;
  Sequence sequence;
  Range keys;
  int first_head;
  Range query_tiles;
  Divisor tiles_per_head;

  SDPA_DEVICE KeyBlock(const Scoring& scoring, const Place& place)
      : place(place),
        sequence(scoring.problem.sequence(place.batch)),
        keys{place.tile * C::kRows, smaller((place.tile + 1) * C::kRows, sequence.keys)},
        first_head(place.head * scoring.problem.group()),
        query_tiles(scoring.ranges.query_tiles(tiles_of(sequence.queries_seeing_any(keys), C::kColumns), place.batch,
                                               place.tile)),
        tiles_per_head(larger(query_tiles.end - query_tiles.begin, 1)) {}

  SDPA_DEVICE int key(int row) const { return keys.begin + row; }
  SDPA_DEVICE bool has(int row) const { return key(row) < keys.end; }
  SDPA_DEVICE int first_channel() const { return C::kChunked ? place.slice * C::kSlice : 0; }

  SDPA_DEVICE bool warp_has_rows() const { return in_whole_warp(has(strip_row<C>(0))); }

  SDPA_DEVICE Strip strip(int head, int strip = 0) const {
    const uint32_t thread = fresh_thread_index();
    const int row = strip_row<C>(strip, thread) + thread % 32 / 4, last = keys.end - 1;
    return {place.batch, sequence, keys, row, {head, head}, {smaller(key(row), last), smaller(key(row + 8), last)}};
  }

  // The walk goes through one head's tiles after another's.
  SDPA_DEVICE QueryTile query_tile(int position) const {
    const int index = query_tiles.begin + tiles_per_head.take(position);
    return {first_head + position, index};
  }

  SDPA_DEVICE auto walk(const Scoring& scoring, int splits) const {
    const int count = scoring.problem.group() * larger(query_tiles.end - query_tiles.begin, 0);
    return Walk(place.split, count, splits, [&scoring, this](int position) {
      const QueryTile tile = query_tile(position);
      const bool inside = has(C::kRows - 1) && covers_tile(sequence.queries_seeing_all(keys), tile.index, C::kColumns);
      return look_at_tile(scoring, place.batch, tile.head, tile.index, place.tile, inside);
    });
  }

  // This block's part of K or V.
  SDPA_DEVICE Rows<C::kType> own_rows(const RowView& view, int channels) const {
    return Rows<C::kType>::of(view, place.batch, place.head, sequence.key_start + keys.begin, keys.end - keys.begin,
                              channels);
  }

  // A tile of Q or dO.
  SDPA_DEVICE Rows<C::kType> query_rows(const RowView& view, QueryTile tile, int channels) const {
    const int first = tile.index * C::kColumns;
    return Rows<C::kType>::of(view, place.batch, tile.head, sequence.query_start + first, sequence.queries - first,
                              channels);
  }

  // Of the dropout of a strip.
  SDPA_DEVICE tile::ScoreBits<C::kColumns> find_kept(const Problem& problem, QueryTile tile, int strip) const {
    return tile::kept_transposed<C::kColumns>(problem.dropout, place.batch * problem.heads + tile.head,
                                              tile.index * C::kColumns, key(strip_row<C>(strip, fresh_thread_index())));
  }

  // Scales and writes one slice of dK and dV.
  SDPA_DEVICE void store(Strips<C, C::kSlice>& grad_key, Strips<C, C::kSlice>& grad_value,
                         const KeyGradientArgs& args) const {
#pragma unroll
    for (int strip = 0; strip < C::kStrips; ++strip) {
      store_strip(grad_key[strip], strip, /*of_keys=*/true, args);
      store_strip(grad_value[strip], strip, /*of_keys=*/false, args);
    }
  }

  // The same for one strip of either.
  SDPA_DEVICE void store_strip(tile::Accumulator<C::kSlice>& sums, int strip, bool of_keys,
                               const KeyGradientArgs& args) const {
    const Problem& problem = args.scoring.problem;
    sums.scale(of_keys ? problem.score.scale : problem.dropout.checked_keep_scale());
    store(sums, strip_row<C>(strip) + tile::lane_row(), args, of_keys ? args.grad_key : args.grad_value,
          of_keys ? args.partial.key : args.partial.value, of_keys ? problem.head_dim : problem.value_dim);
  }

 private:
  // To `partial` if the queries are split, else to `to`, and nowhere if both are absent.
  SDPA_DEVICE void store(const tile::Accumulator<C::kSlice>& from, int upper_row, const KeyGradientArgs& args,
                         const RowView& to, float* partial, int channels) const {
    const Problem& problem = args.scoring.problem;
    if (partial) {
      const auto address = [&](int row) {
        const int64_t part = args.partial.part(problem, place.batch, place.head, key(row), place.split);
        return has(row) ? partial + part * channels + first_channel() : nullptr;
      };
      tile::store_rows<DType::f32>(from, {address(upper_row), address(upper_row + 8)}, channels - first_channel());
    } else if (to) {
      const auto address = [&](int row) {
        return has(row) ? to.row<Element>(place.batch, place.head, sequence.key_start + key(row)) + first_channel()
                        : nullptr;
      };
      tile::store_rows<C::kType>(from, {address(upper_row), address(upper_row + 8)}, channels - first_channel());
    }
  }
};

// The statistics of a tile's queries, in shared memory behind the operands.
template <class C>
struct ColumnStats {
  float logsumexp[C::kColumns];
  float delta[C::kColumns];
  float lse_low[C::kColumns];

  SDPA_DEVICE static ColumnStats& get(int stage = 0) {
    return reinterpret_cast<ColumnStats*>(ptx::dynamic_shared_memory() + C::kOperandBytes)[stage];
  }

  SDPA_DEVICE void fetch(const passes::RowStats& stats, const KeyBlock<C>& block, QueryTile tile) {
    const int column = 4 * threadIdx.x;
    if (column >= C::kColumns) return;
    const int64_t index = stats.delta.offset(block.place.batch, tile.head, block.sequence.query_start) +
                          tile.index * C::kColumns + column;
    ptx::copy_async(ptx::shared_address(logsumexp + column), stats.logsumexp.data + index, true);
    ptx::copy_async(ptx::shared_address(delta + column), stats.delta.data + index, true);
    // Zeros if there is none.
    const bool exists = static_cast<bool>(stats.lse_low);
    ptx::copy_async(ptx::shared_address(lse_low + column), (exists ? stats.lse_low : stats.delta).data + index, exists);
  }

  // Turns finished scores into probabilities. Only a bias brings a low part.
  template <bool kPlain = false>
  SDPA_DEVICE void normalize(Strips<C, C::kColumns>& scores, float scale) const {
    for_each_score([&](int strip, int i, QueryStats query) {
      if (kPlain) query.lse_low = 0.f;
      scores[strip][i] = query.probability(scores[strip][i], scale);
    });
  }

  // Turns dP into the scores' gradient.
  SDPA_DEVICE void differentiate(const Strips<C, C::kColumns>& weights, Strips<C, C::kColumns>& grads,
                                 float keep_scale) const {
    for_each_score([&](int strip, int i, const QueryStats& query) {
      grads[strip][i] = query.grad_score(weights[strip][i], grads[strip][i], keep_scale);
    });
  }

 private:
  template <class Apply>
  SDPA_DEVICE void for_each_score(Apply apply) const {
#pragma unroll
    for (int first = 0; first < C::kColumns / 2; first += 4) {
      const auto pair_of = [&](const float* values) {
        return *reinterpret_cast<const float2*>(values + tile::lane_column() + tile::column_of(first));
      };
      const float2 logsumexps = pair_of(logsumexp), lse_lows = pair_of(lse_low), deltas = pair_of(delta);
      const QueryStats queries[2] = {{logsumexps.x, lse_lows.x, deltas.x}, {logsumexps.y, lse_lows.y, deltas.y}};
#pragma unroll
      for (int i = 0; i < 4 * C::kStrips; ++i) apply(i / 4, first + i % 4, queries[i % 2]);
    }
  }
};

}  // namespace sdpa_memeff::portable
