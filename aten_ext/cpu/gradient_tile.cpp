#include "cpu/gradient_tile.h"

#include <array>
#include <cfloat>
#include <numeric>

namespace sdpa_memeff::cpu {
namespace {

RowSummary* summaries_of(const Matrix<RowSummary>& summaries, const Problem& problem, const Rows& queries) {
  return summaries[problem.varlen ? queries.head : batch_head(problem, queries)] + queries.start + queries.first;
}

class SummaryWorker {
 public:
  SummaryWorker(const BackwardParams& params, const QueryBlocks& blocks, const Matrix<RowSummary>& summaries)
      : params_(params),
        problem_(params.problem),
        blocks_(blocks),
        summaries_(summaries),
        tile_(problem_),
        out_(kQueryTile, problem_.value_dim),
        grad_out_(kQueryTile, problem_.value_dim) {}

  void operator()(int64_t task) {
    const QueryBlock block = blocks_[task];
    for (int64_t tile = block.begin; tile < block.end; ++tile) {
      const Rows queries = block.group.queries(tile);
      RowSummary* summaries = summaries_of(summaries_, problem_, queries);
      summarise(queries, summaries);
      if (std::any_of(summaries, summaries + queries.count, lost_its_sum)) recover_sums(block.group, tile, summaries);
      if (params_.grad_sinks) write_grad_sinks(queries, summaries);
    }
  }

 private:
  static bool lost_its_sum(const RowSummary& summary) { return std::abs(summary.shift) > kLargeLogsumexp; }

  void summarise(const Rows& queries, RowSummary* summaries) {
    load_rows(params_.out, problem_.dtype, queries, out_);
    load_rows(params_.grad_out, problem_.dtype, queries, grad_out_);
    for (int row = 0; row < queries.count; ++row) {
      double delta = std::transform_reduce(out_[row], out_[row + 1], grad_out_[row], 0.0);
      const float logsumexp = stats_of(params_.logsumexp, queries)[row];
      // The gradient of a logsumexp of -inf is often NaN, and must not reach the keys.
      if (params_.grad_logsumexp && logsumexp != -INFINITY) delta -= stats_of(params_.grad_logsumexp, queries)[row];
      summaries[row] = {.shift = subtrahend(logsumexp), .factor = 1.f, .delta = static_cast<float>(delta)};
    }
  }

  // Repeats the forward pass's softmax, to hold a row's largest score and its sum apart.
  void recover_sums(const HeadGroup& group, int64_t tile, RowSummary* summaries) {
    const Rows queries = group.queries(tile);
    std::array<RunningSoftmax, kQueryTile> softmax;
    const Range key_tiles = group.key_tiles_seen_by(tile, tile + 1);
    for (int key_tile = key_tiles.begin; key_tile < key_tiles.end; ++key_tile) {
      const Rows keys = group.keys(key_tile);
      if (!tile_.compute(group.sequence(), queries, keys)) continue;
      for (int row = 0; row < queries.count; ++row) softmax[row].absorb(simd(), tile_.scores()[row], keys.padded);
    }
    for (int row = 0; row < queries.count; ++row) {
      RowSummary& summary = summaries[row];
      // Context parallelism passes the logsumexp over more keys than this call has. That one has to stand.
      RowTotal& total = softmax[row].total;
      add_sink(total, problem_, queries.batch, queries.head);
      const bool is_ours = std::abs((total.max + std::log(total.sum)) / summary.shift - 1) <= 2 * FLT_EPSILON;
      if (lost_its_sum(summary) && is_ours) {
        summary.shift = total.max;
        summary.factor = 1 / total.sum;
      }
    }
  }

  void write_grad_sinks(const Rows& queries, const RowSummary* summaries) const {
    const float sink = problem_.sinks.at(queries.batch, queries.head);
    std::transform(summaries, summaries + queries.count, stats_of(params_.grad_sinks, queries),
                   [sink](const RowSummary& row) { return grad_sink(sink, row.shift, row.delta) * row.factor; });
  }

  const BackwardParams& params_;
  const Problem& problem_;
  const QueryBlocks& blocks_;
  const Matrix<RowSummary>& summaries_;
  ScoreTile tile_;
  Matrix<float> out_;       // [queries, value_dim]
  Matrix<float> grad_out_;  // [queries, value_dim]
};

}  // namespace

Matrix<RowSummary> summarise_rows(const BackwardParams& params) {
  const Problem& problem = params.problem;
  Matrix<RowSummary> summaries(int64_t{problem.varlen ? 1 : problem.batch} * problem.heads,
                               problem.varlen ? problem.varlen.query_rows : problem.queries);
  const QueryBlocks blocks(problem);
  for_each_task(blocks.count(), [&] { return SummaryWorker(params, blocks, summaries); });
  return summaries;
}

GradientTile::GradientTile(const BackwardParams& params, const Matrix<RowSummary>& summaries)
    : params_(params),
      problem_(params.problem),
      summaries_(summaries),
      tile_(problem_),
      value_(kKeyTile, problem_.value_dim),
      value_transposed_(problem_.value_dim, kKeyPitch),
      grad_out_(kQueryTile, problem_.value_dim),
      grad_scores_(kQueryTile, kKeyPitch) {}

void GradientTile::multiply_grad_out_by_values(const Rows& queries, const Rows& keys) {
  if (keys != loaded_values_) {
    load_rows(problem_.value, problem_.dtype, keys, value_);
    transpose(value_, value_transposed_, keys.padded, problem_.value_dim);
    loaded_values_ = keys;
  }
  multiply(grad_out_, value_transposed_, grad_scores_,
           {.rows = queries.padded, .columns = keys.padded, .depth = problem_.value_dim});
  std::fill(grad_scores_[queries.count], grad_scores_[queries.padded], 0.f);
}

bool GradientTile::compute(const Sequence& sequence, const Rows& queries, const Rows& keys) {
  if (!tile_.compute(sequence, queries, keys)) return false;
  tile_.draw(queries, keys);
  load_rows(params_.grad_out, problem_.dtype, queries, grad_out_);
  const bool needs_grad_scores = params_.grad_query || params_.grad_key || params_.grad_bias;
  if (needs_grad_scores) multiply_grad_out_by_values(queries, keys);

  const RowSummary* summaries = summaries_of(summaries_, problem_, queries);
  for (int row = 0; row < queries.count; ++row) {
    const RowSummary& summary = summaries[row];
    float* weights = tile_.scores()[row];
    simd_.exponentiate(weights, keys.padded, summary.shift);
    if (summary.factor != 1.f) simd_.multiply(weights, keys.padded, summary.factor);
    if (needs_grad_scores) {
      tile_.drop(grad_scores_[row], row, keys.padded);
      simd_.softmax_gradient(grad_scores_[row], weights, keys.padded, problem_.dropout.keep_scale, summary.delta);
    }
    tile_.drop(weights, row, keys.padded);
  }
  if (needs_grad_scores) grad_products_ = &tile_.chain(grad_scores_, queries, keys);
  return true;
}

}  // namespace sdpa_memeff::cpu
