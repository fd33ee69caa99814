// The gradient of the bias, at the bias's own size.
#pragma once

#include <vector>

#include "cpu/gradient_tile.h"

namespace sdpa_memeff::cpu {

// A box of the scores.
struct Region {
  Range samples;
  Range heads;
  Range queries;
  Range keys;
};

// The scores, cut into regions that share no element of the gradient: an axis that it is summed over is never cut.
class Regions {
 public:
  struct Step {
    int heads;
    int queries;
    int keys;
  };
  Regions(const BackwardParams& params, Step step);

  int64_t count() const;
  Region operator[](int64_t index) const;

 private:
  struct Axis {
    int size;
    int step;

    int pieces() const { return ceil_div(size, step); }
    Range take(int64_t& index) const;
  };
  Axis samples_, heads_, queries_, keys_;
};

// The part of the gradient that one region sums to.
class BiasSums {
 public:
  explicit BiasSums(const ScoreView& gradient) : gradient_(gradient) {}

  void start(const Region& region);
  void add(const Matrix<float>& grad_scores, const Rows& queries, const Rows& keys);
  void store();

 private:
  double* row(int head, int query) { return &sums_[(int64_t{head} * queries_ + query) * keys_]; }

  const ScoreView& gradient_;
  Region region_{};
  int heads_ = 0, queries_ = 0, keys_ = 0;  // The shape of sums_.
  std::vector<double> sums_;                // One entry may collect every row of every head, too many for fp32.
};

// A pass of its own, in which each task owns one tile of the gradient and recomputes the tiles that are summed into
// it. That costs two more matrix products, but needs no locks and no copy of the gradient for each thread.
void write_bias_gradient(const BackwardParams& params, const Matrix<RowSummary>& summaries);

}  // namespace sdpa_memeff::cpu
