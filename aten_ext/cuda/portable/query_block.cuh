// The rows of a block that owns queries, and the keys that they meet.
#pragma once

#include "cuda/portable/registers.cuh"
#include "cuda/portable/scores.cuh"
#include "cuda/portable/shared_tile.cuh"
#include "cuda/portable/thread.cuh"
#include "cuda/portable/walk.cuh"
#include "cuda/tile/dropout.cuh"

namespace sdpa_memeff::portable {

// Rows of several heads, laid out as PackGqa says.
template <DType kType>
struct GqaRows {
  const tile::Element<kType>* first;
  int64_t head_stride;
  int64_t row_stride;
  PackGqa gqa;
  int queries;
  int channels;

  SDPA_DEVICE bool has(int row) const { return gqa.head_of(row) < gqa.heads && gqa.query_of(row) < queries; }
  SDPA_DEVICE int64_t offset(int row) const { return gqa.head_of(row) * head_stride + gqa.query_of(row) * row_stride; }
};

template <class C>
struct QueryBlock {
  using Element = tile::Element<C::kType>;
  static constexpr int kShift = PackGqa::none(C::kRows).shift;

  int batch;
  int first_head;
  int key_head;
  int first_query;
  int slice;
  PackGqa gqa;
  Sequence sequence;

  SDPA_DEVICE QueryBlock(const Problem& problem, int batch, int first_head, int query_tile, int slice = 0,
                         PackGqa gqa = {1, kShift})
      : batch(batch),
        first_head(first_head),
        key_head(first_head / problem.group()),
        first_query(query_tile * C::kRows),
        slice(slice),
        gqa(gqa),
        sequence(problem.sequence(batch)) {}

  SDPA_DEVICE static int own_row(int half, int strip = 0, uint32_t thread = threadIdx.x) {
    return strip_row<C>(strip, thread) + thread % 32 / 4 + 8 * half;
  }

  SDPA_DEVICE int slice_start() const { return C::kChunked ? slice * C::kShares * C::kSlice : 0; }
  SDPA_DEVICE int first_channel() const { return slice_start() + share_of_warp<C>() * C::kSlice; }  // Of this warp.
  SDPA_DEVICE int head(int row) const { return first_head + gqa.head_of(row); }
  SDPA_DEVICE int query(int row) const { return first_query + gqa.query_of(row); }
  SDPA_DEVICE bool has(int row) const { return gqa.head_of(row) < gqa.heads && query(row) < sequence.queries; }
  SDPA_DEVICE bool warp_has_rows() const { return in_whole_warp(has(strip_row<C>(0))); }
  SDPA_DEVICE Range queries() const { return {first_query, smaller(first_query + C::kRows, sequence.queries)}; }

  SDPA_DEVICE Strip strip(int strip = 0) const {
    const int row = own_row(0, strip, fresh_thread_index());
    const int upper = has(row) ? row : 0, lower = has(row + 8) ? row + 8 : 0;
    return {batch, sequence, queries(), row, {head(upper), head(lower)}, {query(upper), query(lower)}};
  }

  SDPA_DEVICE Range key_tiles() const { return tiles_of(sequence.keys_seen_by_any(queries()), C::kColumns); }

  // Over the tiles of keys that these queries may see. Splits take them in turns, so they share any padding evenly.
  SDPA_DEVICE auto walk(const Scoring& scoring, int split = 0, int splits = 1) const {
    const Range tiles = scoring.ranges.key_tiles(key_tiles(), batch, first_query / C::kRows);
    return Walk(tiles.begin + split, tiles.end, splits,
                [&scoring, this](int key_tile) { return look_at(scoring, key_tile); });
  }

  SDPA_DEVICE Look look_at(const Scoring& scoring, int key_tile) const {
    return look_at_tile(scoring, batch, first_head, first_query / C::kRows, key_tile,
                        covers_tile(sequence.keys_seen_by_all(queries()), key_tile, C::kColumns));
  }

  // This block's part of Q or dO.
  SDPA_DEVICE GqaRows<C::kType> own_rows(const RowView& view, int channels) const {
    return {view.row<Element>(batch, first_head, sequence.query_start + first_query),
            view.head_stride,
            view.row_stride,
            gqa,
            sequence.queries - first_query,
            channels};
  }

  // A tile of K or V.
  SDPA_DEVICE Rows<C::kType> key_rows(const RowView& view, int key_tile, int channels) const {
    const int first = key_tile * C::kColumns;
    return Rows<C::kType>::of(view, batch, key_head, sequence.key_start + first, sequence.keys - first, channels);
  }

  // The same for a forward pass.
  SDPA_DEVICE CachedRows<C::kType> cached_rows(const Problem& problem, const RowView& view, int key_tile,
                                               int channels) const {
    const Range used = sequence.keys_seen_by_any(queries());
    return CachedRows<C::kType>{problem.pages, view, batch, key_head, sequence.key_start, used, 0, channels}.from(
        key_tile * C::kColumns, 0);
  }

  // Zeroes the dropped elements of one of the warp's strips of a tile.
  SDPA_DEVICE void drop(tile::Accumulator<C::kColumns>& weights, const Problem& problem, int key_tile,
                        int strip = 0) const {
    if (!problem.dropout) return;
    const int row = strip_row<C>(strip, fresh_thread_index());
    tile::drop(weights, problem.dropout, batch * problem.heads + head(row), query(row), key_tile * C::kColumns);
  }

  // Writes one slice of the output or of dQ.
  SDPA_DEVICE void store(const tile::Accumulator<C::kSlice>& from, const RowView& to, int channels,
                         int strip = 0) const {
    const auto address = [&](int row) {
      return has(row) ? to.row<Element>(batch, head(row), sequence.query_start + query(row)) + first_channel()
                      : nullptr;
    };
    tile::store_rows<C::kType>(from, {address(own_row(0, strip)), address(own_row(1, strip))},
                               channels - first_channel());
  }
};

}  // namespace sdpa_memeff::portable
