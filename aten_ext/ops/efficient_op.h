// A call of one of PyTorch's four efficient attention ops, in the private ops' terms. The "top-level" forward and
// backward ops index tensors as [batch, heads, rows, channels], the "low-level" ones as [batch, rows, heads, channels].
#pragma once

#include "ops/arguments.h"

namespace sdpa_memeff::ops {

class EfficientOp : public Arguments {
 public:
  EfficientOp(const c10::OperatorHandle& op, c10::Stack& stack)
      : Arguments(op, stack), stack_(stack), is_low_level_(has("custom_mask_type")), is_backward_(has("grad_out_")) {}

  bool is_low_level() const { return is_low_level_; }
  bool is_backward() const { return is_backward_; }
  c10::IValue& mask() const { return (*this)[is_low_level_ ? "bias" : "attn_bias"]; }

  // Takes Q, K, V, the output or a gradient of one from the op's order of dimensions to ours, or back.
  at::Tensor swap_layout(const at::Tensor& rows) const {
    if (!is_low_level_ || !rows.defined()) return rows;
    TORCH_CHECK(rows.dim() == 4,
                "sdpa_memeff: expected tensors of shape [batch, length, heads, head dim], but one has shape ",
                rows.sym_sizes());
    return rows.transpose(1, 2);
  }
  Gradients swap_layout(const Gradients& gradients) const {
    return {swap_layout(gradients[0]), swap_layout(gradients[1]), swap_layout(gradients[2]), gradients[3]};
  }

  Call call() const {
    const EfficientOp& op = *this;
    Call call = UserCall{.query = swap_layout(tensor("query")),
                         .key = swap_layout(tensor("key")),
                         .value = swap_layout(tensor("value")),
                         .mask = tensor_of(mask()),
                         .dropout_p = op["dropout_p"].toDouble(),
                         .is_causal = !is_low_level_ && op["is_causal"].toBool(),
                         .scale = op["scale"].toOptional<double>()}
                    .as_call();
    if (!is_low_level_) return call;

    call.query_starts = tensor("cu_seqlens_q");
    call.key_starts = tensor("cu_seqlens_k");
    if (!is_backward()) call.key_counts = tensor("seqlen_k");
    call.max_queries = op["max_seqlen_q"].toOptional<c10::SymInt>();
    call.max_keys = op["max_seqlen_k"].toOptional<c10::SymInt>();
    call.unverified = true;

    const int64_t mask_type = op["custom_mask_type"].toInt(),
                  window = op["window_size"].toOptional<int64_t>().value_or(0);
    TORCH_CHECK(mask_type >= 0 && mask_type <= 2, "sdpa_memeff: expected custom_mask_type to be 0 (none), 1 (causal ",
                "from the top left) or 2 (causal from the bottom right), but it is ", mask_type);
    TORCH_CHECK(window >= 0, "sdpa_memeff: expected window_size to be at least 0, but it is ", window);
    TORCH_CHECK(window == 0 || mask_type != 0, "sdpa_memeff: window_size needs a causal custom_mask_type, 1 or 2");
    if (window > 0) call.before = window - 1;
    if (mask_type != 0) call.after = 0;
    call.bottom_right = mask_type == 2;
    return call;
  }

  BackwardInputs backward_inputs() const {
    return {.grad_out = swap_layout(tensor("grad_out_")),
            .out = swap_layout(tensor("out")),
            .logsumexp = tensor("logsumexp"),
            .seed = tensor("philox_seed"),
            .offset = tensor("philox_offset"),
            .needed = is_low_level_ ? std::array{true, true, true, (*this)["bias_requires_grad"].toBool()}
                                    : (*this)["grad_input_mask"].to<std::array<bool, 4>>()};
  }

  // Takes the output, the logsumexp, the seed and the offset.
  void give_forward_results(const Call& call, const FourTensors& results) const {
    give_results(*this, stack_, swap_layout(results[0]), results[1], results[2], results[3]);
    if (!is_low_level_) return;
    const c10::SymInt queries = call.query.sym_size(2);
    torch::jit::push(stack_, call.packed() ? call.max_queries.value_or(queries) : queries,
                     call.max_keys.value_or(call.key.sym_size(2)));
  }

 private:
  c10::Stack& stack_;
  bool is_low_level_;
  bool is_backward_;
};

}  // namespace sdpa_memeff::ops
