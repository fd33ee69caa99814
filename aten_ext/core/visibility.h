// Which keys a query may see by position alone: packed sequences, causal masks, windows and ranges.
#pragma once

#include "core/host_device.h"

namespace sdpa_memeff {

// Lengths are at most this, so that a position plus or minus a reach always fits in 32 bits.
inline constexpr int kMaxLength = 1 << 29;

// The half-open interval [begin, end). It is empty when end <= begin.
struct alignas(8) Range {
  int begin;
  int end;

  SDPA_HOST_DEVICE bool is_empty() const { return end <= begin; }
  SDPA_HOST_DEVICE bool contains(int index) const { return begin <= index && index < end; }
  SDPA_HOST_DEVICE Range operator&(Range other) const { return {larger(begin, other.begin), smaller(end, other.end)}; }
};

// The tiles of this size that a range touches.
SDPA_HOST_DEVICE Range tiles_of(Range range, int size) {
  return range.end > range.begin ? Range{range.begin / size, ceil_div(range.end, size)} : Range{0, 0};
}

// Query i sees the keys from `before` ahead of its diagonal to `after` behind it. Causal is after = 0, and a causal
// window of w keys adds before = w - 1. Both lie in [0, kUnbounded].
struct Band {
  static constexpr int kUnbounded = 2 * kMaxLength;

  int before = kUnbounded;
  int after = kUnbounded;
  bool bottom_right = false;  // The diagonal ends at the last key instead of starting at the first.

  SDPA_HOST_DEVICE bool bounded() const { return before != kUnbounded || after != kUnbounded; }
};

// [batch, query], with dense queries: the keys that each may see. Any two numbers make a valid range.
struct KeyRanges {
  const Range* data = nullptr;
  int64_t batch_stride = 0;

  SDPA_HOST_DEVICE Range at(int batch, int query) const { return data[batch * batch_stride + query]; }
  SDPA_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
};

// Sequences laid end to end along the rows of Q, and of K and V. The arrays live where the tensors do.
//
// A paged call has key_counts and no key_starts, and its queries are packed or not.
struct Varlen {
  const int32_t* query_starts = nullptr;  // [sequences + 1]
  const int32_t* key_starts = nullptr;    // [sequences + 1]
  // [sequences], optional: each one's keys, from its start. For a backward pass these must not overlap.
  const int32_t* key_counts = nullptr;
  int query_rows = 0;  // Rows in Q, spare ones included.
  int key_rows = 0;
  // The call's longest lengths are its caller's word, and the offsets are on a GPU, where the host cannot check them.
  // A sequence that is longer gets NaN for its output, unless Problem::has_open_end() covers it.
  bool unverified = false;

  // Whether the queries are packed.
  SDPA_HOST_DEVICE explicit operator bool() const { return query_starts != nullptr; }
};

// One sample of a batch, or one of the packed sequences. Queries and keys are counted from its own start.
struct Sequence {
  int query_start;  // First row in Q; zero unless packed.
  int key_start;
  int queries;
  int keys;
  int lowest;  // Query i sees key j when lowest <= j - i <= highest.
  int highest;

  // The keys that at least one of these queries sees, and those that all of them see.
  SDPA_HOST_DEVICE Range keys_seen_by_any(Range rows) const {
    return {larger(rows.begin + lowest, 0), smaller(rows.end + highest, keys)};
  }
  SDPA_HOST_DEVICE Range keys_seen_by_all(Range rows) const { return keys_seen_by_any({rows.end - 1, rows.begin + 1}); }
  SDPA_HOST_DEVICE Range keys_seen_by(int query) const { return keys_seen_by_any({query, query + 1}); }

  // The tiles of keys that a tile of queries sees any of.
  SDPA_HOST_DEVICE Range key_tiles_seen_by(int query_tile, int tile_queries, int tile_keys) const {
    const Range rows{query_tile * tile_queries, smaller((query_tile + 1) * tile_queries, queries)};
    return rows.end > rows.begin ? tiles_of(keys_seen_by_any(rows), tile_keys) : Range{0, 0};
  }

  // The queries that see at least one of these keys, and those that see all of them.
  SDPA_HOST_DEVICE Range queries_seeing_any(Range columns) const {
    return {larger(columns.begin - highest, 0), smaller(columns.end - lowest, queries)};
  }
  SDPA_HOST_DEVICE Range queries_seeing_all(Range columns) const {
    return queries_seeing_any({columns.end - 1, columns.begin + 1});
  }
  SDPA_HOST_DEVICE Range queries_seeing(int key) const { return queries_seeing_any({key, key + 1}); }
};

// `queries` and `keys` are the dense lengths, or the longest packed ones. Offsets are clamped to the tensors, because
// nobody can check them on the host without waiting for the GPU.
SDPA_HOST_DEVICE Sequence find_sequence(const Varlen& varlen, const Band& band, int queries, int keys, int batch) {
  int query_start = 0, key_start = 0;
  if (varlen) {
    query_start = clamp(varlen.query_starts[batch], 0, varlen.query_rows);
    const int query_end = clamp(varlen.query_starts[batch + 1], query_start, varlen.query_rows);
    queries = smaller(query_end - query_start, queries);
  }
  if (varlen.key_starts) {
    key_start = clamp(varlen.key_starts[batch], 0, varlen.key_rows);
    const int key_count =
        varlen.key_counts ? varlen.key_counts[batch] : larger(varlen.key_starts[batch + 1], key_start) - key_start;
    keys = clamp(key_count, 0, smaller(keys, varlen.key_rows - key_start));
  } else if (varlen.key_counts) {
    // A sequence that its pages cannot hold starts past them, where every key is missing. See Pages::find.
    const auto key_count = static_cast<uint32_t>(varlen.key_counts[batch]);
    if (key_count > static_cast<uint32_t>(keys)) key_start = keys;
    keys = smaller<uint32_t>(key_count, keys);
  }
  const int diagonal = band.bottom_right ? keys - queries : 0;
  return {query_start, key_start, queries, keys, diagonal - band.before, diagonal + band.after};
}

}  // namespace sdpa_memeff
