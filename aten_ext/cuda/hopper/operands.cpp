#include "cuda/hopper/operands.h"

#include <span>

#include "cuda/passes/pieces.h"

namespace sdpa_memeff::hopper {
namespace {

// To TMA, an fp32 number that is still whole is two 16-bit columns.
passes::RowTensor as_halves(passes::RowTensor tensor) {
  const RowView& view = tensor.view;
  tensor.view = {view.data, 2 * view.batch_stride, 2 * view.head_stride, 2 * view.row_stride};
  tensor.channels *= 2;
  return tensor;
}

}  // namespace

Operands::Operands(const Problem& problem, const RowView& grad_out)
    : problem_(problem),
      tensors_{passes::like_keys(problem, problem.key, problem.head_dim),
               passes::like_keys(problem, problem.value, problem.value_dim),
               passes::like_queries(problem, problem.query, problem.head_dim),
               passes::like_queries(problem, grad_out, problem.value_dim)} {}

Operands Operands::for_forward(const ForwardParams& params, const plan::HopperForward& plan,
                               const cuda::Context& context) {
  const Problem& problem = params.problem;
  Operands operands(problem, {});
  if (problem.dtype != DType::f32) return operands;
  const plan::ForwardVariant& variant = plan::kForwardVariants[plan.variant];
  auto& [key, value, query, _] = operands.tensors_;
  if (plan.arithmetic == plan::Arithmetic::fp16x2_if_accurate) {
    operands.piece_count_ =
        passes::split_fp16x2_if_accurate({query, key, value, problem.score.scale, variant.splits_queries()}, context);
  } else {
    passes::split_bf16x3(std::span(operands.tensors_).first(variant.splits_queries() ? 2 : 3), context);
  }
  return operands;
}

Operands Operands::for_backward(const BackwardParams& params, const cuda::Context& context) {
  Operands operands(params.problem, params.grad_out);
  if (params.problem.dtype == DType::f32) passes::split_bf16x3(operands.tensors_, context);
  return operands;
}

TensorMap Operands::whole_query(Box box) const {
  return map(as_halves(passes::like_queries(problem_, problem_.query, problem_.head_dim)), problem_.queries, 1, box);
}

TensorMap Operands::map(const passes::RowTensor& tensor, int longest, int pieces, Box box) const {
  return make_tensor_map(tensor.view,
                         {.batch = tensor.batch,
                          .heads = tensor.heads,
                          .rows = longest,
                          .columns = tensor.channels,
                          .pieces = pieces,
                          .packed_rows = problem_.varlen ? tensor.rows : 0},
                         box);
}

TensorMap Operands::map_keys(const passes::RowTensor& tensor, Box box) const {
  if (!problem_.pages) return map(tensor, problem_.most_keys(), pieces(), box);
  return make_tensor_map(tensor.view, {tensor.batch, tensor.heads, tensor.rows, tensor.channels}, box);
}

TensorMap map_scores(const ScoreView& view, const Problem& problem, Box box) {
  const RowView rows{view.data, view.batch_stride, view.head_stride, view.query_stride};
  passes::RowTensor scores{rows, problem.batch, problem.heads, view.query_stride ? problem.queries : 1, problem.keys};
  if (view.dtype == DType::f32) scores = as_halves(scores);
  return make_tensor_map(scores.view, {scores.batch, scores.heads, scores.rows, scores.channels}, box);
}

}  // namespace sdpa_memeff::hopper
