#include "cpu/bias_gradient.h"

#include <numeric>

namespace sdpa_memeff::cpu {
namespace {

// Samples, heads, query tiles or key tiles.
struct Axis {
  int size;
  bool summed;

  int tasks() const { return summed ? 1 : size; }

  // Takes this axis's digit off a task's number, and returns the indices that the task covers.
  Range take(int64_t& task) const {
    const int index = static_cast<int>(task % tasks());
    task /= tasks();
    return summed ? Range{0, size} : Range{index, index + 1};
  }
};

struct Axes {
  Axis batch, head, query, key;

  Axes(const Problem& problem, const ScoreView& gradient)
      : batch{problem.batch, gradient.batch_stride == 0},
        head{problem.heads, gradient.head_stride == 0},
        query{ceil_div(problem.queries, kQueryTile), gradient.query_stride == 0},
        key{ceil_div(problem.keys, kKeyTile), gradient.key_stride == 0} {}

  int64_t tasks() const { return int64_t{batch.tasks()} * head.tasks() * query.tasks() * key.tasks(); }
};

class BiasGradientWorker {
 public:
  BiasGradientWorker(const BackwardParams& params, const Matrix<RowSummary>& summaries, const Axes& axes)
      : problem_(params.problem),
        gradient_(params.grad_bias),
        axes_(axes),
        tile_(params, summaries),
        sums_(kQueryTile, kKeyPitch) {}

  void operator()(int64_t task) {
    const Range query_tiles = axes_.query.take(task), key_tiles = axes_.key.take(task);
    const Range heads = axes_.head.take(task), samples = axes_.batch.take(task);
    const int first_query = query_tiles.begin * kQueryTile, first_key = key_tiles.begin * kKeyTile;
    const int rows = axes_.query.summed ? 1 : smaller(problem_.queries - first_query, kQueryTile);
    const int columns = axes_.key.summed ? 1 : smaller(problem_.keys - first_key, kKeyTile);

    for (int row = 0; row < rows; ++row) std::fill_n(sums_[row], columns, 0.0);
    for (int batch = samples.begin; batch < samples.end; ++batch) {
      for (int head = heads.begin; head < heads.end; ++head) add_tiles(batch, head, query_tiles, key_tiles);
    }
    const Rows owned{.batch = samples.begin, .head = heads.begin, .first = first_query};
    for (int row = 0; row < rows; ++row) {
      float sums[kKeyTile];
      std::copy_n(sums_[row], columns, sums);
      simd().narrow(gradient_.dtype, sums, score_address(gradient_, owned, row, first_key), gradient_.key_stride,
                    columns, 1.f);
    }
  }

 private:
  void add_tiles(int batch, int head, Range query_tiles, Range key_tiles) {
    const int heads_in_group = problem_.group();
    const HeadGroup group(problem_, int64_t{batch} * problem_.key_heads + head / heads_in_group);
    for (int key_tile = key_tiles.begin; key_tile < key_tiles.end; ++key_tile) {
      const Rows keys = group.keys(key_tile);
      for (int64_t query_tile = query_tiles.begin; query_tile < query_tiles.end; ++query_tile) {
        const Rows queries = group.queries(query_tile * heads_in_group + head % heads_in_group);
        if (tile_.compute(group.sequence(), queries, keys)) add_tile(queries.count, keys.count);
      }
    }
  }

  void add_tile(int rows, int columns) {
    for (int row = 0; row < rows; ++row) {
      const float* addend = tile_.grad_scores()[row];
      double* sums = sums_[axes_.query.summed ? 0 : row];
      if (axes_.key.summed) {
        *sums = std::accumulate(addend, addend + columns, *sums);
      } else {
        std::transform(sums, sums + columns, addend, sums, std::plus());
      }
    }
  }

  const Problem& problem_;
  const ScoreView& gradient_;
  const Axes& axes_;
  GradientTile tile_;
  Matrix<double> sums_;  // [queries, keys]. One entry may collect every row of every head, too many for fp32.
};

}  // namespace

void write_bias_gradient(const BackwardParams& params, const Matrix<RowSummary>& summaries) {
  const Axes axes(params.problem, params.grad_bias);
  for_each_task(axes.tasks(), [&] { return BiasGradientWorker(params, summaries, axes); });
}

}  // namespace sdpa_memeff::cpu
