// Turns tensors into the kernels' views, going through a copy only for rows that the kernels cannot address.
//
// The CPU gets the alignment that CUDA demands, so that a machine without a GPU tests every copy here.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "ops/backend.h"
#include "ops/checks.h"

namespace sdpa_memeff::ops {

DType kernel_dtype(at::ScalarType dtype);

// Takes up to four dimensions, counted from the last. An undefined tensor gives an absent view.
ScoreView score_view(const at::Tensor& scores);

// Takes a contiguous tensor that is laid out like the call's logsumexp, or an undefined one.
StatView stat_view(const at::Tensor& stats, const Call& call);

// K and V that were expanded over the heads are one head, which lets a kernel share its tiles among the query heads.
// The backward pass cannot merge them, and in fp32 the two passes must choose their kernels alike.
Problem with_shared_heads_merged(Problem problem, bool trains);

// Owns the copies that one launch needs. Tensors are [batch, heads, rows, channels], with at least one row.
class Staging {
 public:
  Staging(const Backend& backend, bool packed) : backend_(backend), packed_(packed) {}

  // The number of channels that the kernels see. The added ones are zeros, which change no score.
  static int64_t width(const at::Tensor& tensor);
  static bool needs_copy(const at::Tensor& tensor);

  Problem problem(const Call& call, const Sizes& sizes, const Dropout& dropout);
  RowView input(const at::Tensor& tensor) { return view(readable(tensor), packed_); }
  // An undefined tensor gives an absent view.
  RowView output(const at::Tensor& tensor, bool zeroed = false);

  // Call after the launch.
  void copy_outputs_back() const;

 private:
  // Bits are copied if they have lost their alignment, as they may in a saved-tensor hook.
  ScoreView mask(const at::Tensor& tensor);
  const at::Tensor& readable(const at::Tensor& tensor);
  Varlen varlen(const Call& call, const Sizes& sizes);
  Pages pages(const Call& call);
  KeyRanges ranges(const at::Tensor& tensor, int64_t queries);
  HeadView per_head(const at::Tensor& tensor);
  const int32_t* integers(const at::Tensor& tensor);
  at::Tensor buffer_for(const at::Tensor& tensor) const;
  static RowView view(const at::Tensor& tensor, bool packed);

  struct Redirected {
    at::Tensor result;
    at::Tensor buffer;
  };

  const Backend& backend_;
  bool packed_;
  c10::SmallVector<at::Tensor, 8> inputs_;
  c10::SmallVector<Redirected, 3> outputs_;
};

}  // namespace sdpa_memeff::ops
