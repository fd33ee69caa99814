// The forward pass: each task takes a block of query tiles through the keys with an online softmax.
#include <vector>

#include "cpu/attention.h"
#include "cpu/score_tile.h"

namespace sdpa_memeff::cpu {
namespace {

class ForwardWorker {
 public:
  ForwardWorker(const ForwardParams& params, const QueryBlocks& blocks)
      : params_(params),
        problem_(params.problem),
        blocks_(blocks),
        tile_(problem_),
        value_(kKeyTile, problem_.value_dim),
        out_(blocks.tiles_in_each() * kQueryTile, problem_.value_dim),
        softmax_(blocks.tiles_in_each() * kQueryTile) {}

  void operator()(int64_t task) {
    const QueryBlock block = blocks_[task];
    const auto for_each_tile = [&](auto visit) {
      for (int64_t tile = block.begin; tile < block.end; ++tile) {
        visit(block.group.queries(tile), static_cast<int>(tile - block.begin) * kQueryTile);
      }
    };

    for_each_tile([&](const Rows& queries, int slot) { clear(queries, slot); });
    const Range key_tiles = block.group.key_tiles_seen_by(block.begin, block.end);
    for (int key_tile = key_tiles.begin; key_tile < key_tiles.end; ++key_tile) {
      const Rows keys = block.group.keys(key_tile);
      for_each_tile([&](const Rows& queries, int slot) {
        if (tile_.compute(block.group.sequence(), queries, keys)) accumulate(queries, keys, slot);
      });
    }
    for_each_tile([&](const Rows& queries, int slot) { store(queries, slot); });
  }

 private:
  // A tile's `slot` is its first row in out_ and softmax_.
  void clear(const Rows& queries, int slot) {
    std::fill(out_[slot], out_[slot + queries.padded], 0.f);
    std::fill_n(&softmax_[slot], queries.count, RunningSoftmax{});
  }

  void accumulate(const Rows& queries, const Rows& keys, int slot) {
    tile_.draw(queries, keys);
    for (int row = 0; row < queries.count; ++row) {
      float* weights = tile_.scores()[row];
      const float shrink = softmax_[slot + row].absorb(simd_, weights, keys.padded);
      if (shrink != 1.f) simd_.multiply(out_[slot + row], problem_.value_dim, shrink);
      tile_.drop(weights, row, keys.padded);
    }
    if (keys != loaded_values_) {
      load_keys(problem_, problem_.value, keys, value_);
      loaded_values_ = keys;
    }
    multiply(tile_.scores(), value_, out_,
             {.rows = queries.padded,
              .columns = problem_.value_dim,
              .depth = keys.padded,
              .accumulate = true,
              .first_row = slot,
              .batch_invariant = problem_.batch_invariant});
  }

  void store(const Rows& queries, int slot) {
    for (int row = 0; row < queries.count; ++row) {
      const RowTotal& total = softmax_[slot + row].total;
      const RowResult result = finish_row(total, problem_, queries.batch, queries.head);
      float* out = out_[slot + row];
      if (total.is_empty()) std::fill_n(out, problem_.value_dim, 0.f);  // Hidden values may be NaN.
      simd_.narrow(problem_.dtype, out, row_address(params_.out, problem_.dtype, queries, row), 1, problem_.value_dim,
                   result.factor);
      if (params_.logsumexp) stats_of(params_.logsumexp, queries)[row] = result.logsumexp(params_.empty_logsumexp);
    }
  }

  const ForwardParams& params_;
  const Problem& problem_;
  const QueryBlocks& blocks_;
  const Simd& simd_ = simd();
  ScoreTile tile_;
  Rows loaded_values_;
  Matrix<float> value_;  // [keys, value_dim]
  Matrix<float> out_;    // [the block's queries, value_dim], not yet divided by the sums.
  std::vector<RunningSoftmax> softmax_;
};

}  // namespace

void forward(const ForwardParams& params) {
  const Problem& problem = params.problem;
  if (const StatView& logsumexp = params.logsumexp) {  // What no query overwrites is a spare row, or padding.
    const int64_t heads = int64_t{logsumexp.is_packed() ? 1 : problem.batch} * problem.heads;
    std::fill_n(logsumexp.data, heads * logsumexp.length, logsumexp.is_packed() ? params.empty_logsumexp : INFINITY);
  }
  const Varlen& varlen = problem.varlen;
  zero_spare_rows(problem, {params.out, varlen.query_starts, problem.heads, varlen.query_rows, problem.value_dim});
  const QueryBlocks blocks(problem);
  for_each_task(blocks.count(), [&] { return ForwardWorker(params, blocks); });
}

}  // namespace sdpa_memeff::cpu
