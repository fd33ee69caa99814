// How a call is cut into tiles, and how their rows move between tensors and fp32 buffers.
#pragma once

#include <algorithm>
#include <bit>
#include <utility>

#include "core/params.h"
#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace sdpa_memeff::cpu {

// Consecutive rows of one head of one sequence: a tile's queries, or its keys.
struct Rows {
  int batch = -1;
  int head = 0;
  int start = 0;   // The sequence's first row in the tensor.
  int first = 0;   // Counted from there.
  int count = 0;   // Zero past the end of a short packed sequence.
  int padded = 0;  // The count, rounded up to one of a few sizes. Buffers hold zeros in the extra rows.

  Range range() const { return {first, first + count}; }
  bool operator==(const Rows&) const = default;
};

// One head of K and V in one sequence, with the query heads that read it. Groups share no row of any result.
class HeadGroup {
 public:
  HeadGroup(const Problem& problem, int64_t index)
      : batch_(static_cast<int>(index / problem.key_heads)),
        key_head_(static_cast<int>(index % problem.key_heads)),
        heads_(problem.group()),
        sequence_(problem.sequence(batch_)) {}

  static int64_t count(const Problem& problem) { return int64_t{problem.batch} * problem.key_heads; }
  static int64_t most_query_tiles(const Problem& problem) {
    return int64_t{problem.group()} * ceil_div(problem.queries, kQueryTile);
  }

  const Sequence& sequence() const { return sequence_; }
  int key_tiles() const { return ceil_div(sequence_.keys, kKeyTile); }
  int64_t query_tiles() const { return int64_t{heads_} * ceil_div(sequence_.queries, kQueryTile); }

  Rows keys(int tile) const {
    const int first = tile * kKeyTile, count = clamp(sequence_.keys - first, 0, kKeyTile);
    return {batch_, key_head_, sequence_.key_start, first, count, round_up(count, count > 64 ? 2 * kLanes : kLanes)};
  }

  // Query tiles are numbered by position, then by head.
  Rows queries(int64_t tile) const {
    const int first = static_cast<int>(tile / heads_) * kQueryTile;
    const int count = clamp(sequence_.queries - first, 0, kQueryTile);
    const int padded = count > kLanes ? round_up(count, kLanes) : std::bit_ceil<unsigned>(count);
    return {batch_, key_head_ * heads_ + static_cast<int>(tile % heads_), sequence_.query_start, first, count, padded};
  }

  // The key tiles that the band lets any of the query tiles in [begin, end) see.
  Range key_tiles_seen_by(int64_t begin, int64_t end) const {
    const Range seen = sequence_.keys_seen_by_any({queries(begin).first, queries(end - 1).range().end});
    return seen.begin < seen.end ? Range{seen.begin / kKeyTile, ceil_div(seen.end, kKeyTile)} : Range{0, 0};
  }

  // The query tiles [first, second) that the band lets see any of these keys.
  std::pair<int64_t, int64_t> query_tiles_seeing(const Rows& keys) const {
    const Range seeing = sequence_.queries_seeing_any(keys.range());
    if (seeing.end <= seeing.begin) return {0, 0};
    return {int64_t{heads_} * (seeing.begin / kQueryTile), int64_t{heads_} * ceil_div(seeing.end, kQueryTile)};
  }

 private:
  int batch_;
  int key_head_;
  int heads_;
  Sequence sequence_;
};

// The query tiles [begin, end) of a group. They take each key tile in turn, so that it is converted once for them all.
struct QueryBlock {
  HeadGroup group;
  int64_t begin;
  int64_t end;

  bool empty() const { return end <= begin; }
};

// A call's query tiles as tasks: blocks as large as will still keep every thread busy.
class QueryBlocks {
 public:
  explicit QueryBlocks(const Problem& problem) : problem_(problem) {
    const int64_t tiles = HeadGroup::most_query_tiles(problem);
    const int64_t fair_share = tiles * HeadGroup::count(problem) / (kTasksPerThread * thread_count());
    size_ = static_cast<int>(clamp<int64_t>(fair_share, 1, smaller(tiles, kLargest)));
    per_group_ = ceil_div<int64_t>(tiles, size_);
  }

  int64_t count() const { return HeadGroup::count(problem_) * per_group_; }
  int tiles_in_each() const { return size_; }

  // Last queries first: under a causal mask theirs are the longest tasks.
  QueryBlock operator[](int64_t task) const {
    const HeadGroup group(problem_, task / per_group_);
    const int64_t begin = (per_group_ - 1 - task % per_group_) * size_;
    return {group, begin, smaller(begin + size_, group.query_tiles())};
  }

 private:
  static constexpr int64_t kLargest = 8;
  static constexpr int64_t kTasksPerThread = 4;

  const Problem& problem_;
  int size_;
  int64_t per_group_;
};

inline int64_t batch_head(const Problem& problem, const Rows& queries) {
  return int64_t{queries.batch} * problem.heads + queries.head;
}

inline void* row_address(const RowView& view, DType dtype, const Rows& rows, int row) {
  const int64_t position = rows.start + rows.first + row;
  return dtype == DType::f32 ? static_cast<void*>(view.row<float>(rows.batch, rows.head, position))
                             : view.row<uint16_t>(rows.batch, rows.head, position);
}

inline void* score_address(const ScoreView& view, const Rows& queries, int row, int key) {
  return static_cast<char*>(view.data) +
         view.offset(queries.batch, queries.head, queries.first + row, key) * size_of(view.dtype);
}

// Fills `to`, whose pitch is the view's number of channels, with the rows times a factor, and then their padding.
inline void load_rows(const RowView& view, DType dtype, const Rows& rows, const Matrix<float>& to, float factor = 1.f) {
  const auto widen = simd().widen;
  for (int row = 0; row < rows.count; ++row) {
    widen(dtype, row_address(view, dtype, rows, row), 1, to[row], static_cast<int>(to.pitch()), factor);
  }
  std::fill(to[rows.count], to[rows.padded], 0.f);
}

inline void store_rows(const RowView& view, DType dtype, const Rows& rows, const float* from, int channels,
                       float factor) {
  const auto narrow = simd().narrow;
  for (int row = 0; row < rows.count; ++row, from += channels) {
    narrow(dtype, from, row_address(view, dtype, rows, row), 1, channels, factor);
  }
}

inline void transpose(const Matrix<float>& from, const Matrix<float>& to, int rows, int columns) {
  simd().transpose(from[0], from.pitch(), to[0], to.pitch(), rows, columns);
}

}  // namespace sdpa_memeff::cpu
