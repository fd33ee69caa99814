// Brings inputs of any rank to the four dimensions that the ops take, and the output back.
#pragma once

#include "ops/call.h"

namespace sdpa_memeff::ops {

class Folding {
 public:
  // `leading` is what check_user_call() returned.
  Folding(const UserCall& call, c10::SymIntArrayRef leading);

  at::Tensor unfold(const at::Tensor& out) const;

  at::Tensor query;  // [batch, heads, queries, head_dim]
  at::Tensor key;    // [batch, key_heads, keys, head_dim]
  at::Tensor value;  // [batch, key_heads, keys, value_dim]
  at::Tensor mask;   // 4-D and not expanded further, or undefined.

 private:
  void group_axes(bool grouped_heads);
  at::Tensor merge_axes(const at::Tensor& tensor) const;

  c10::SymIntArrayRef leading_;
  at::DimVector order_;  // Every axis: the batch's, the heads', and the last two. Empty if the inputs are 4-D.
  size_t batch_axes_ = 0;
};

}  // namespace sdpa_memeff::ops
