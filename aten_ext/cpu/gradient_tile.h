// One tile of the backward pass: the attention weights, recomputed, and the gradient of the scores.
#pragma once

#include "cpu/score_tile.h"

namespace sdpa_memeff::cpu {

// What every tile of a row needs to know about the whole row.
struct RowSummary {
  float shift;  // The row's weights are exp(score - shift) * factor.
  float factor;
  float delta;  // sum(grad_out * out) - grad_logsumexp
};

// [batch * heads, queries], or [heads, rows] when packed. Also writes the shares of the sinks' gradient.
Matrix<RowSummary> summarise_rows(const BackwardParams& params);

class GradientTile {
 public:
  GradientTile(const BackwardParams& params, const Matrix<RowSummary>& summaries);

  // Returns false for a hidden tile. Otherwise all the matrices below hold this tile, with zeros as padding.
  bool compute(const Sequence& sequence, const Rows& queries, const Rows& keys);

  const Matrix<float>& scaled_query() const { return tile_.scaled_query(); }
  const Matrix<float>& key() const { return tile_.key(); }
  const Matrix<float>& grad_out() const { return grad_out_; }
  const Matrix<float>& kept_weights() const { return tile_.scores(); }  // After dropout, but without its keep_scale.
  // These two are not computed if only V needs a gradient.
  const Matrix<float>& grad_scores() const { return grad_scores_; }
  const Matrix<float>& grad_products() const { return *grad_products_; }

 private:
  void multiply_grad_out_by_values(const Rows& queries, const Rows& keys);

  const BackwardParams& params_;
  const Problem& problem_;
  const Matrix<RowSummary>& summaries_;
  const Simd& simd_ = simd();
  ScoreTile tile_;
  Rows loaded_values_;
  Matrix<float> value_;             // [keys, value_dim]
  Matrix<float> value_transposed_;  // [value_dim, keys]
  Matrix<float> grad_out_;          // [queries, value_dim]
  Matrix<float> grad_scores_;       // [queries, keys]
  const Matrix<float>* grad_products_ = &grad_scores_;
};

}  // namespace sdpa_memeff::cpu
