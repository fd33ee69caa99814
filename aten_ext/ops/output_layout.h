// The strides of the output. Callers come to rely on those of whichever backend PyTorch chooses: they write .view(),
// and an exported program has dropped each .contiguous() that did nothing.
#pragma once

#include "ops/stock.h"

namespace sdpa_memeff::ops {

class OutputLayout {
 public:
  // That of the backend which PyTorch would have chosen. There is none if that is to be as the efficient op has it: if
  // only that backend is switched on, or if PyTorch would refuse the call. `leading` is from check_user_call().
  static std::optional<OutputLayout> of_stock(const UserCall& call, c10::SymIntArrayRef leading);

  OutputLayout(StockBackend backend, bool on_gpu, const UserCall& call, c10::SymIntArrayRef leading);

  // For concrete sizes. The second gives them for the output that the efficient op makes for this 4-D query.
  at::DimVector strides() const;
  at::DimVector folded_strides(const at::Tensor& folded_query) const;

  // Copies the output if it is laid out in another way.
  at::Tensor apply(const at::Tensor& out) const;

 private:
  int64_t rank() const { return std::ssize(leading_) + 2; }
  c10::SymInt size(int64_t axis) const;
  c10::SymInt pitch() const;
  bool is_equivalent(const OutputLayout& other) const;
  void follow_query(bool broadcast_axes_outermost);

  const UserCall* call_;
  c10::SymIntArrayRef leading_;
  at::DimVector order_;  // Every axis but the channels, from the outermost in.
  bool padded_ = false;  // Rows are a multiple of 8 channels apart.
};

}  // namespace sdpa_memeff::ops
