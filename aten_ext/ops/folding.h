// Brings a call of any rank to the four dimensions that the ops take, and its results back.
#pragma once

#include "ops/call.h"

namespace sdpa_memeff::ops {

class Folding {
 public:
  // `leading` is what the call's check returned. Offsets of packed sequences are those within each sample. Beside a
  // verified max_queries they must run from its first row to its last.
  Folding(Call call, c10::SymIntArrayRef leading);

  // False if the mask, the bias and the ranges vary along such different axes that fold() would write one out at a
  // larger size, or give the heads different ranges.
  bool can_fold() const;
  // The call for each index of the first axis.
  std::vector<Call> unbind() const;

  Call fold() const;
  // Takes the output, or the logsumexp with a last dimension of size 1.
  at::Tensor unfold(at::Tensor out) const;

 private:
  void group_axes(const at::Tensor& scores);
  bool is_mixed(const at::Tensor& scores, c10::IntArrayRef axes) const;
  bool spares(const at::Tensor& scores) const;
  at::Tensor merge_axes(const at::Tensor& tensor) const;
  at::Tensor merge_axes_of_scores(const at::Tensor& scores) const;
  c10::IntArrayRef batch_axes() const { return c10::IntArrayRef(order_).slice(0, batch_axes_); }
  c10::IntArrayRef head_axes() const {
    return c10::IntArrayRef(order_).slice(batch_axes_, leading_.size() - batch_axes_);
  }

  Call call_;  // With Q, K and V expanded, and the others of their rank.
  c10::SymIntArrayRef leading_;
  at::DimVector order_;  // Every axis: the batch's, the heads', and the last two. Empty if the inputs are 4-D.
  size_t batch_axes_ = 0;
};

}  // namespace sdpa_memeff::ops
