// The 16-bit tensors that TMA brings to the tensor cores: the inputs themselves, or their pieces in fp32.
#pragma once

#include <array>

#include "cuda/context.h"
#include "cuda/hopper/args.h"
#include "cuda/passes/rows.h"

namespace sdpa_memeff::hopper {

class Operands {
 public:
  // In fp32, these launch the passes that split the inputs.
  static Operands for_forward(const ForwardParams& params, const plan::HopperForward& plan,
                              const cuda::Context& context);
  static Operands for_backward(const BackwardParams& params, const cuda::Context& context);

  TensorMap key(Box box) const { return map_keys(tensors_[0], box); }
  TensorMap value(Box box) const { return map_keys(tensors_[1], box); }
  TensorMap query(Box box) const { return map(tensors_[2], problem_.queries, pieces(), box); }
  TensorMap grad_out(Box box) const { return map(tensors_[3], problem_.queries, pieces(), box); }
  TensorMap whole_query(Box box) const;  // In fp32, for a kernel that splits it.

  const int* piece_count() const { return piece_count_; }  // See Inputs::pieces.

 private:
  Operands(const Problem& problem, const RowView& grad_out);

  int pieces() const { return problem_.dtype == DType::f32 ? 3 : 1; }
  TensorMap map(const passes::RowTensor& tensor, int longest, int pieces, Box box) const;
  TensorMap map_keys(const passes::RowTensor& tensor, Box box) const;

  const Problem& problem_;
  std::array<passes::RowTensor, 4> tensors_;
  const int* piece_count_ = nullptr;
};

// A bias or its gradient.
TensorMap map_scores(const ScoreView& view, const Problem& problem, Box box);

}  // namespace sdpa_memeff::hopper
