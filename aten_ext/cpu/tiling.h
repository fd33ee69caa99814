// How a call is cut into tiles, and how their rows move between tensors and fp32 buffers.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <vector>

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

// The smallest range that holds both.
inline Range hull(Range a, Range b) {
  return a.is_empty() ? b : b.is_empty() ? a : Range{smaller(a.begin, b.begin), larger(a.end, b.end)};
}

// One head of K and V in one sequence, with the query heads that read it. Groups share no row of any result.
class HeadGroup {
 public:
  HeadGroup(const Problem& problem, int64_t index)
      : problem_(problem),
        batch_(static_cast<int>(index / problem.key_heads)),
        key_head_(static_cast<int>(index % problem.key_heads)),
        heads_(problem.group()),
        sequence_(problem.sequence(batch_)) {}

  static int64_t count(const Problem& problem) { return int64_t{problem.batch} * problem.key_heads; }
  static HeadGroup first_of(const Problem& problem, int batch) { return {problem, int64_t{batch} * problem.key_heads}; }

  int batch() const { return batch_; }
  int heads() const { return heads_; }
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

  // The span of key tiles that the band and the ranges let any of the query tiles in [begin, end) see.
  Range key_tiles_seen_by(int64_t begin, int64_t end) const {
    const Range rows{queries(begin).first, queries(end - 1).range().end};
    if (!problem_.ranges) return tiles_of(sequence_.keys_seen_by_any(rows), kKeyTile);
    Range seen{0, 0};
    for (int row = rows.begin; row < rows.end; ++row) seen = hull(seen, problem_.keys_seen_by(sequence_, batch_, row));
    return tiles_of(seen, kKeyTile);
  }

 private:
  const Problem& problem_;
  int batch_;
  int key_head_;
  int heads_;
  Sequence sequence_;
};

// The sum and the largest of something that each group has, such as its tiles.
struct Tally {
  double total = 0;
  int64_t most = 0;

  template <class Count>
  Tally(const Problem& problem, Count count) {
    for (int batch = 0; batch < problem.batch; ++batch) {
      const int64_t own = std::invoke(count, HeadGroup::first_of(problem, batch));
      total += static_cast<double>(own) * problem.key_heads;
      most = larger(most, own);
    }
  }
};

// Numbers the tasks of a call in which each group has its own count of them, so that a short sequence has few.
class GroupTasks {
 public:
  struct Task {
    HeadGroup group;
    int64_t index;  // Within the group.
  };

  template <class Count>
  GroupTasks(const Problem& problem, Count count) : problem_(problem), firsts_(problem.batch + int64_t{1}) {
    for (int batch = 0; batch < problem.batch; ++batch) {
      const int64_t own = std::invoke(count, HeadGroup::first_of(problem, batch));
      firsts_[batch + 1] = firsts_[batch] + own * problem.key_heads;
    }
  }

  int64_t count() const { return firsts_.back(); }
  Task operator[](int64_t task) const {
    const int64_t batch = std::ranges::upper_bound(firsts_, task) - firsts_.begin() - 1;
    const int64_t place = task - firsts_[batch], each = (firsts_[batch + 1] - firsts_[batch]) / problem_.key_heads;
    return {HeadGroup(problem_, batch * problem_.key_heads + place / each), place % each};
  }

 private:
  const Problem& problem_;
  std::vector<int64_t> firsts_;  // Of each sequence.
};

// The query tiles [begin, end) of a group. They take each key tile in turn, so that it is converted once for them all.
struct QueryBlock {
  HeadGroup group;
  int64_t begin;
  int64_t end;
};

// A call's query tiles as tasks: blocks as large as will still keep every thread busy.
class QueryBlocks {
 public:
  explicit QueryBlocks(const Problem& problem)
      : size_(best_size(problem)), tasks_(problem, [this](const HeadGroup& group) { return blocks_in(group); }) {}

  int64_t count() const { return tasks_.count(); }
  int tiles_in_each() const { return size_; }

  // Last queries first: under a causal mask theirs are the longest tasks.
  QueryBlock operator[](int64_t task) const {
    const auto [group, index] = tasks_[task];
    const int64_t begin = (blocks_in(group) - 1 - index) * size_;
    return {group, begin, smaller(begin + size_, group.query_tiles())};
  }

 private:
  static constexpr int64_t kLargest = 8;
  static constexpr int64_t kTasksPerThread = 4;

  static int best_size(const Problem& problem) {
    const Tally tiles(problem, &HeadGroup::query_tiles);
    const auto fair_share = static_cast<int64_t>(tiles.total / (kTasksPerThread * thread_count()));
    return static_cast<int>(larger<int64_t>(std::min({fair_share, tiles.most, kLargest}), 1));
  }
  int64_t blocks_in(const HeadGroup& group) const { return ceil_div<int64_t>(group.query_tiles(), size_); }

  int size_;
  GroupTasks tasks_;
};

inline int64_t batch_head(const Problem& problem, const Rows& queries) {
  return int64_t{queries.batch} * problem.heads + queries.head;
}

inline float* stats_of(const StatView& view, const Rows& queries) {
  return view.row(queries.batch, queries.head, queries.start) + queries.first;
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

// The same for K or V, which may be paged.
inline void load_keys(const Problem& problem, const RowView& view, const Rows& keys, const Matrix<float>& to) {
  if (!problem.pages) return load_rows(view, problem.dtype, keys, to);
  const auto widen = simd().widen;
  for (int row = 0; row < keys.count; ++row) {
    const Pages::Slot slot = problem.pages.find(keys.batch, keys.first + row);
    const void* key = row_address(view, problem.dtype, {.batch = slot.page, .head = keys.head}, slot.row);
    widen(problem.dtype, key, 1, to[row], static_cast<int>(to.pitch()), 1.f);
  }
  std::fill(to[keys.count], to[keys.padded], 0.f);
}

// One result of a packed call.
struct PackedRows {
  const RowView& view;
  const int32_t* starts;
  int heads;
  int rows;
  int channels;
};

// Those before the first sequence and after the last.
inline void zero_spare_rows(const Problem& problem, const PackedRows& result) {
  if (!result.view || !result.starts) return;
  const size_t bytes = size_t{1} * result.channels * size_of(problem.dtype);
  for (const Range spare : {Range{0, result.starts[0]}, Range{result.starts[problem.batch], result.rows}}) {
    for (int row = spare.begin; row < spare.end; ++row) {
      for (int head = 0; head < result.heads; ++head) {
        std::memset(row_address(result.view, problem.dtype, {.batch = 0, .head = head}, row), 0, bytes);
      }
    }
  }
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
