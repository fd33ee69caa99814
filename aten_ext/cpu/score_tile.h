// One tile of scores and its dropout draws. Both passes compute them here, so they agree to the bit.
#pragma once

#include "core/row_epilogue.h"
#include "cpu/tiling.h"

namespace sdpa_memeff::cpu {

class ScoreTile {
 public:
  explicit ScoreTile(const Problem& problem);

  // Computes the scores, with -inf for hidden keys and padding. If the band, the ranges, the mask or the bias hides
  // the whole tile, returns false without reading Q or K.
  bool compute(const Sequence& sequence, const Rows& queries, const Rows& keys);

  // From the gradient of those scores to what dQ and dK are sums of. Once for each tile.
  const Matrix<float>& chain(const Matrix<float>& grad_scores, const Rows& queries, const Rows& keys) const;

  void draw(const Rows& queries, const Rows& keys);
  // Applies the draws of the tile's row to `values`.
  void drop(float* values, int row, int width) const;

  const Matrix<float>& scores() const { return scores_; }
  const Matrix<float>& scaled_query() const { return scaled_query_; }
  const Matrix<float>& key() const { return key_; }

 private:
  enum class Coverage { empty, partial, full };

  Range visible_columns(const Sequence& sequence, const Rows& queries, int row, const Rows& keys) const;
  Coverage mask_coverage(const Rows& queries, const Rows& keys) const;
  void apply_mask(const Rows& queries, int row, const Rows& keys) const;
  bool bias_hides_all(const Rows& queries, const Rows& keys) const;
  const float* bias_row(const Rows& queries, int row, const Rows& keys) const;

  const Problem& problem_;
  const Simd& simd_ = simd();
  Rows loaded_keys_;
  Matrix<float> scaled_query_;    // [queries, head_dim]
  Matrix<float> key_;             // [keys, head_dim]
  Matrix<float> key_transposed_;  // [head_dim, keys]
  Matrix<float> scores_;          // [queries, keys]
  Matrix<float> derivatives_;     // [queries, keys], of the cap.
  Matrix<float> bias_row_;        // [1, keys]
  Matrix<uint16_t> draws_;        // [queries, keys]
};

// The online softmax of one row.
struct RunningSoftmax {
  RowTotal total{-INFINITY, 0.f};

  // Turns a tile's scores into weights, and returns the factor by which the earlier weights have shrunk.
  float absorb(const Simd& simd, float* scores, int width) {
    const float before = total.max;
    total.max = larger(before, simd.largest(scores, width));
    const float shrink = total.max == before ? 1.f : std::exp(before - total.max);
    total.sum = total.sum * shrink + simd.exponentiate(scores, width, subtrahend(total.max));
    return shrink;
  }
};

}  // namespace sdpa_memeff::cpu
