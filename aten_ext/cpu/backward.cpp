// The backward pass. Every result has one owner, which adds its tiles in order, so no bit depends on a race.
#include "cpu/attention.h"
#include "cpu/bias_gradient.h"

namespace sdpa_memeff::cpu {
namespace {

// The gradient of K or of V for one key tile. It is summed transposed, so that only a narrow operand has to be.
class KeyGradient {
 public:
  KeyGradient(const RowView& view, DType dtype, int channels, float factor)
      : view_(view),
        dtype_(dtype),
        channels_(view ? channels : 0),
        factor_(factor),
        operand_(channels_, kQueryPitch),
        sums_(channels_, kKeyPitch),
        rows_(kKeyTile, channels_) {}

  // Adds weights^T * operand, for weights of [queries, keys] and an operand of [queries, channels].
  void add(const Matrix<float>& weights, const Matrix<float>& operand, const Rows& queries, const Rows& keys) {
    if (!view_) return;
    transpose(operand, operand_, queries.padded, channels_);
    multiply(operand_, weights, sums_,
             {.rows = channels_, .columns = keys.padded, .depth = queries.padded, .accumulate = started_});
    started_ = true;
  }

  // Stores the sums, and starts again from zero.
  void flush(const Rows& keys) {
    if (!view_) return;
    if (started_) {
      transpose(sums_, rows_, channels_, keys.padded);
    } else {
      std::fill(rows_[0], rows_[keys.count], 0.f);
    }
    store_rows(view_, dtype_, keys, rows_[0], channels_, factor_);
    started_ = false;
  }

 private:
  RowView view_;
  DType dtype_;
  int channels_;
  float factor_;
  bool started_ = false;
  Matrix<float> operand_;  // [channels, queries]
  Matrix<float> sums_;     // [channels, keys]
  Matrix<float> rows_;     // [keys, channels]
};

// For each key tile, the span of query tiles that see it. A worker keeps them for the sequence that it is at.
class Viewers {
 public:
  struct Span {
    int64_t begin = 0;
    int64_t end = 0;
  };

  Span of(const HeadGroup& group, int key_tile) {
    if (group.batch() != batch_) find_spans(group);
    return spans_[key_tile];
  }

 private:
  void find_spans(const HeadGroup& group) {
    batch_ = group.batch();
    spans_.assign(group.key_tiles(), {});
    for (int64_t tile = 0; tile < group.query_tiles(); tile += group.heads()) {
      const Range seen = group.key_tiles_seen_by(tile, tile + 1);
      for (int key_tile = seen.begin; key_tile < seen.end; ++key_tile) {
        Span& span = spans_[key_tile];
        span = {span.end == 0 ? tile : span.begin, tile + group.heads()};
      }
    }
  }

  int batch_ = -1;
  std::vector<Span> spans_;
};

// Writes whichever of the gradients of Q, K and V its parameters ask for.
class Sweeper {
 public:
  Sweeper(const BackwardParams& params, const Matrix<RowSummary>& summaries, int64_t most_query_tiles)
      : problem_(params.problem),
        grad_query_(params.grad_query),
        tile_(params, summaries),
        grad_key_(params.grad_key, problem_.dtype, problem_.head_dim, 1.f),
        grad_value_(params.grad_value, problem_.dtype, problem_.value_dim, problem_.dropout.keep_scale),
        slot_rows_(smaller(round_up(problem_.queries, kLanes), kQueryTile)),
        query_sums_(grad_query_ ? most_query_tiles * slot_rows_ : 0, problem_.head_dim) {}

  // For the gradient of Q the key tiles must be all that the block sees; for K or V the block must be the whole group.
  void sweep(const QueryBlock& block, Range key_tiles, BiasSums* bias_sums = nullptr) {
    const auto slot = [&](int64_t tile) { return (tile - block.begin) * slot_rows_; };
    if (grad_query_) std::fill(query_sums_[0], query_sums_[slot(block.end)], 0.f);
    for (int key_tile = key_tiles.begin; key_tile < key_tiles.end; ++key_tile) {
      const Rows keys = block.group.keys(key_tile);
      const auto [begin, end] = viewers_.of(block.group, key_tile);
      for (int64_t tile = larger(begin, block.begin); tile < smaller(end, block.end); ++tile) {
        const Rows queries = block.group.queries(tile);
        if (!tile_.compute(block.group.sequence(), queries, keys)) continue;
        accumulate(queries, keys, slot(tile));
        if (bias_sums) bias_sums->add(tile_.grad_scores(), queries, keys);
      }
      grad_key_.flush(keys);
      grad_value_.flush(keys);
    }
    for (int64_t tile = block.begin; grad_query_ && tile < block.end; ++tile) {
      store_rows(grad_query_, problem_.dtype, block.group.queries(tile), query_sums_[slot(tile)], problem_.head_dim,
                 problem_.score.scale);
    }
  }

 private:
  void accumulate(const Rows& queries, const Rows& keys, int64_t slot) {
    grad_value_.add(tile_.kept_weights(), tile_.grad_out(), queries, keys);
    grad_key_.add(tile_.grad_products(), tile_.scaled_query(), queries, keys);
    if (!grad_query_) return;
    multiply(tile_.grad_products(), tile_.key(), query_sums_,
             {.rows = queries.padded,
              .columns = problem_.head_dim,
              .depth = keys.padded,
              .accumulate = true,
              .first_row = slot});
  }

  const Problem& problem_;
  const RowView& grad_query_;
  GradientTile tile_;
  Viewers viewers_;
  KeyGradient grad_key_;
  KeyGradient grad_value_;
  int slot_rows_;             // Rows of query_sums_ for each query tile.
  Matrix<float> query_sums_;  // [the block's queries, head_dim]
};

// All three gradients at once, with a task for each group.
void sweep_by_group(const BackwardParams& params, const Matrix<RowSummary>& summaries) {
  const Problem& problem = params.problem;
  const int64_t most_tiles = Tally(problem, &HeadGroup::query_tiles).most;
  for_each_task(HeadGroup::count(problem), [&] {
    return [&, sweeper = Sweeper(params, summaries, most_tiles)](int64_t task) mutable {
      const HeadGroup group(problem, task);
      sweeper.sweep({group, 0, group.query_tiles()}, {0, group.key_tiles()});
    };
  });
}

// All four gradients at once, with a task for each region of whole groups.
void sweep_by_region(const BackwardParams& params, const Matrix<RowSummary>& summaries, const Regions& regions) {
  const Problem& problem = params.problem;
  const int64_t most_tiles = Tally(problem, &HeadGroup::query_tiles).most;
  for_each_task(regions.count(), [&] {
    return [&, sweeper = Sweeper(params, summaries, most_tiles),
            bias_sums = BiasSums(params.grad_bias)](int64_t task) mutable {
      const Region region = regions[task];
      bias_sums.start(region);
      for (int64_t batch = region.samples.begin; batch < region.samples.end; ++batch) {
        for (int head = region.heads.begin; head < region.heads.end; head += problem.group()) {
          const HeadGroup group(problem, batch * problem.key_heads + head / problem.group());
          sweeper.sweep({group, 0, group.query_tiles()}, {0, group.key_tiles()}, &bias_sums);
        }
      }
      bias_sums.store();
    };
  });
}

// The gradients of K and V, with a task for each key tile.
void sweep_by_keys(BackwardParams params, const Matrix<RowSummary>& summaries) {
  params.grad_query = {};
  params.grad_bias = {};
  const GroupTasks tasks(params.problem, &HeadGroup::key_tiles);
  for_each_task(tasks.count(), [&] {
    return [&, sweeper = Sweeper(params, summaries, 0)](int64_t task) mutable {
      const auto [group, tile] = tasks[task];
      sweeper.sweep({group, 0, group.query_tiles()}, {static_cast<int>(tile), static_cast<int>(tile) + 1});
    };
  });
}

// The gradient of Q, with a task for each block of query tiles.
void sweep_by_queries(BackwardParams params, const Matrix<RowSummary>& summaries) {
  params.grad_key = params.grad_value = {};
  const QueryBlocks blocks(params.problem);
  for_each_task(blocks.count(), [&] {
    return [&, sweeper = Sweeper(params, summaries, blocks.tiles_in_each())](int64_t task) mutable {
      const QueryBlock block = blocks[task];
      sweeper.sweep(block, block.group.key_tiles_seen_by(block.begin, block.end));
    };
  });
}

// One sweep takes five matrix products a tile and two take seven, but with few tasks one leaves threads idle.
bool one_sweep_is_faster(int64_t tasks) { return 5 * round_up<int64_t>(tasks, thread_count()) <= 7 * tasks; }

// How many groups like the largest would make as much work as all of them.
int64_t equivalent_groups(const Problem& problem) {
  const Tally tiles(problem, [](const HeadGroup& group) { return group.query_tiles() * group.key_tiles(); });
  return std::llround(tiles.total / larger<int64_t>(tiles.most, 1));
}

void zero_spare_gradients(const BackwardParams& params) {
  const Problem& problem = params.problem;
  const Varlen& varlen = problem.varlen;
  zero_spare_rows(problem,
                  {params.grad_query, varlen.query_starts, problem.heads, varlen.query_rows, problem.head_dim});
  if (varlen.key_counts) return;  // The caller has zeroed dK and dV.
  zero_spare_rows(problem, {params.grad_key, varlen.key_starts, problem.key_heads, varlen.key_rows, problem.head_dim});
  zero_spare_rows(problem,
                  {params.grad_value, varlen.key_starts, problem.key_heads, varlen.key_rows, problem.value_dim});
}

// Whether each thread may hold the bias gradient of a whole group, which then takes at most 8 MiB.
bool bias_sums_fit(const Problem& problem) {
  return int64_t{problem.queries} * problem.keys <= (1 << 20) / problem.group();
}

}  // namespace

void backward(const BackwardParams& params) {
  zero_spare_gradients(params);
  const Matrix<RowSummary> summaries = summarise_rows(params);
  const Problem& problem = params.problem;
  if (params.grad_bias && bias_sums_fit(problem)) {
    const Regions regions(params, {.heads = problem.group(), .queries = problem.queries, .keys = problem.keys});
    if (one_sweep_is_faster(regions.count())) return sweep_by_region(params, summaries, regions);
  }
  const bool needs_keys = params.grad_key || params.grad_value;
  if (params.grad_query && needs_keys && one_sweep_is_faster(equivalent_groups(problem))) {
    sweep_by_group(params, summaries);
  } else {
    if (needs_keys) sweep_by_keys(params, summaries);
    if (params.grad_query) sweep_by_queries(params, summaries);
  }
  if (params.grad_bias) write_bias_gradient(params, summaries);
}

}  // namespace sdpa_memeff::cpu
