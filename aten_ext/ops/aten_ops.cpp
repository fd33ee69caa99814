// Our kernels for PyTorch's efficient attention ops. They can be reached without the shim, so they take any strides.
// The "top-level" ops index tensors as [batch, heads, rows, channels], the "low-level" ones as [batch, rows, heads,
// channels].
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_efficient_attention_backward_cuda_dispatch.h>
#include <ATen/ops/_efficient_attention_forward_cuda_dispatch.h>
#include <ATen/ops/_fill_mem_eff_dropout_mask_cuda_dispatch.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_backward_cuda_dispatch.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention_cuda_dispatch.h>
#include <ATen/ops/empty_like.h>

#include "ops/handoff.h"
#include "ops/launch.h"
#include "ops/recomputation.h"
#include "ops/stock.h"
#include "ops/switch.h"

namespace sdpa_memeff::ops {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using FourTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// --- Whose call it is. PyTorch has kernels for these ops on CUDA only.

// A graph that was traced through the shim outlives disable(), and may hold a top-level call that only we can run.
[[maybe_unused]] bool needs_our_kernel(const Tensor& query, const Tensor& key, const Tensor& value,
                                       const Tensor& bias) {
  if (query.dim() != 4 || key.dim() != 4 || value.dim() != 4) return false;
  const auto has_odd_rows = [](const Tensor& t) {
    return t.stride(3) != 1 || t.size(3) * t.element_size() % kRowAlignment != 0;
  };
  if (has_odd_rows(query) || has_odd_rows(key) || has_odd_rows(value)) return true;
  if (key.size(1) != query.size(1) && !kStockEfficientGroupsHeads) return true;
  return bias.defined() && (bias.scalar_type() != query.scalar_type() ||
                            !bias.sizes().equals({query.size(0), query.size(1), query.size(2), key.size(2)}));
}

// A call with dropout that has not come through the shim, as from a compiled graph, may be a recomputation too.
[[maybe_unused]] bool is_stock_forward(const Tensor& query, const Tensor& key, double dropout_p) {
  if (!query.is_cuda()) return false;
  if (!has_kernels_for(query)) return true;
  if (HandoffScope::kernel() != Kernel::undecided) return HandoffScope::kernel() == Kernel::stock;
  if (dropout_p == 0) return !is_enabled();
  const DropoutCall call(query, key);
  const Precedent precedent = call.precedent();
  const bool ours = precedent.ours.value_or(precedent.enabled);
  call.note(ours, /*has_node=*/at::GradMode::is_enabled());
  return !ours;
}

// The dropout streams differ, so a backward pass goes to whoever ran its forward pass, whatever the switch says now.
// During graph capture the offset is on the device: then the switch decides, and the kernel checks the mark.
[[maybe_unused]] bool is_stock_backward(const Tensor& query, const Tensor& offset, double dropout_p) {
  if (!query.is_cuda()) return false;
  if (!has_kernels_for(query)) return true;
  if (!offset.defined() || !offset.is_cpu() || offset.scalar_type() != at::kLong || offset.numel() != 1) {
    return !is_enabled();
  }
  check_storage("the offset", offset);
  // Without dropout, a forward pass from before the first enable() left its offset uninitialised.
  const auto bits = static_cast<uint64_t>(*offset.const_data_ptr<int64_t>());
  return (dropout_p > 0 ? bits & kOffsetMark : bits) != kOffsetMark;
}

// --- The top-level ops

FourTensors top_level_forward(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& bias,
                              bool keep_logsumexp, double dropout_p, bool is_causal, std::optional<double> scale) {
  if constexpr (kWithCuda) {
    if (is_stock_forward(query, key, dropout_p) &&
        !(has_kernels_for(query) && needs_our_kernel(query, key, value, or_undefined(bias)))) {
      const HandoffScope stock({.kernel = Kernel::stock});  // PyTorch's kernel calls the low-level op.
      return at::cuda::_scaled_dot_product_efficient_attention(query, key, value, bias, keep_logsumexp, dropout_p,
                                                               is_causal, scale);
    }
  }
  Call call = efficient_call(query, key, value, or_undefined(bias), dropout_p, is_causal, scale);
  call.out_strides = HandoffScope::out_strides(query);
  Attended result = run_forward(call, keep_logsumexp);
  return {std::move(result.out), std::move(result.logsumexp), std::move(result.random.seed),
          std::move(result.random.offset)};
}

FourTensors top_level_backward(const Tensor& grad_out, const Tensor& query, const Tensor& key, const Tensor& value,
                               const Tensor& bias, const Tensor& out, const Tensor& logsumexp, const Tensor& seed,
                               const Tensor& offset, double dropout_p, std::array<bool, 4> needed, bool is_causal,
                               std::optional<double> scale) {
  if (!grad_out.defined()) return {};
  if constexpr (kWithCuda) {
    if (is_stock_backward(query, offset, dropout_p) &&
        !(has_kernels_for(query) && needs_our_kernel(query, key, value, bias))) {
      return at::cuda::_scaled_dot_product_efficient_attention_backward(
          grad_out, query, key, value, bias, out, logsumexp, seed, offset, dropout_p, needed, is_causal, scale);
    }
  }
  const Call call = efficient_call(query, key, value, bias, dropout_p, is_causal, scale);
  // The meta promises dQ, dK and dV whatever is needed, and context parallelism adds up all three.
  const Gradients all = empty_gradients(call, {true, true, true, needed[3]});
  const auto computed = [](const Tensor& gradient, bool wanted) {
    if (!wanted && gradient.defined()) gradient.zero_();
    return wanted ? gradient : Tensor();
  };
  run_backward(
      call, {out, logsumexp, {seed, offset}}, grad_out, /*grad_logsumexp=*/{},
      {computed(all.query, needed[0]), computed(all.key, needed[1]), computed(all.value, needed[2]), all.bias});
  return {all.query, all.key, all.value, all.bias};
}

// --- The low-level ops

Tensor swap_heads_and_rows(const Tensor& tensor) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  TORCH_CHECK(tensor.dim() == 4,
              "sdpa_memeff: expected tensors of shape [batch, length, heads, head dim], but one has shape ",
              tensor.sizes());
  return tensor.transpose(1, 2);
}

Band low_level_band(int64_t mask_type, std::optional<int64_t> window_size) {
  TORCH_CHECK(mask_type >= 0 && mask_type <= 2, "sdpa_memeff: expected custom_mask_type to be 0 (none), 1 (causal ",
              "from the top left) or 2 (causal from the bottom right), but it is ", mask_type);
  const bool has_window = band_reach("window_size", window_size.value_or(0)) > 0;
  TORCH_CHECK(!has_window || mask_type != 0, "sdpa_memeff: window_size needs a causal custom_mask_type, 1 or 2");
  return {.before = has_window ? band_reach("window_size", *window_size - 1) : Band::kUnbounded,
          .after = mask_type != 0 ? 0 : Band::kUnbounded,
          .bottom_right = mask_type == 2};
}

Call low_level_call(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& bias,
                    const OptionalTensor& query_starts, const OptionalTensor& key_starts, double dropout_p,
                    std::optional<double> scale) {
  Call call = efficient_call(swap_heads_and_rows(query), swap_heads_and_rows(key), swap_heads_and_rows(value),
                             or_undefined(bias), dropout_p, /*is_causal=*/false, scale);
  call.query_starts = or_undefined(query_starts);
  call.key_starts = or_undefined(key_starts);
  call.unverified = true;
  return call;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt> low_level_forward(
    const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& bias,
    const OptionalTensor& query_starts, const OptionalTensor& key_starts, std::optional<int64_t> max_queries,
    std::optional<int64_t> max_keys, double dropout_p, int64_t mask_type, bool keep_logsumexp,
    std::optional<double> scale, const OptionalTensor& key_counts, std::optional<int64_t> window_size) {
  if constexpr (kWithCuda) {
    if (is_stock_forward(query, key, dropout_p)) {
      auto results = at::cuda::_efficient_attention_forward(query, key, value, bias, query_starts, key_starts,
                                                            max_queries, max_keys, dropout_p, mask_type, keep_logsumexp,
                                                            scale, key_counts, window_size);
      // Left uninitialised without dropout, it could hold the mark from an earlier call of ours.
      if (const Tensor& offset = std::get<3>(results); dropout_p == 0 && offset.is_cpu()) offset.zero_();
      return results;
    }
  }
  Call call = low_level_call(query, key, value, bias, query_starts, key_starts, dropout_p, scale);
  call.key_counts = or_undefined(key_counts);
  call.max_queries = max_queries;
  call.max_keys = max_keys;
  call.band = low_level_band(mask_type, window_size);
  const Attended result = run_forward(call, keep_logsumexp);
  return {swap_heads_and_rows(result.out),
          result.logsumexp,
          result.random.seed,
          result.random.offset,
          call.packed() ? max_queries.value_or(query.size(1)) : query.size(1),
          max_keys.value_or(key.size(1))};
}

// Laid out as the meta says: like the inputs, or as three slices of one [batch, rows, 3, heads, channels] tensor.
std::array<Tensor, 3> low_level_gradients(const Tensor& query, const Tensor& key, const Tensor& value, bool shared) {
  if (!shared) return {at::empty_like(query), at::empty_like(key), at::empty_like(value)};
  TORCH_CHECK(key.sizes() == query.sizes() && value.sizes() == query.sizes(),
              "sdpa_memeff: shared_storage_dqdkdv needs query, key and value of one shape");
  const Tensor all = query.new_empty({query.size(0), query.size(1), 3, query.size(2), query.size(3)});
  return {all.select(2, 0), all.select(2, 1), all.select(2, 2)};
}

FourTensors low_level_backward(const Tensor& grad_out, const Tensor& query, const Tensor& key, const Tensor& value,
                               const OptionalTensor& bias, const Tensor& out, const OptionalTensor& query_starts,
                               const OptionalTensor& key_starts, int64_t max_queries, int64_t max_keys,
                               const Tensor& logsumexp, double dropout_p, const Tensor& seed, const Tensor& offset,
                               int64_t mask_type, bool bias_needs_gradient, std::optional<double> scale,
                               std::optional<int64_t> key_splits, std::optional<int64_t> window_size,
                               bool shared_storage) {
  if (!grad_out.defined()) return {};
  if constexpr (kWithCuda) {
    if (is_stock_backward(query, offset, dropout_p)) {
      return at::cuda::_efficient_attention_backward(
          grad_out, query, key, value, bias, out, query_starts, key_starts, max_queries, max_keys, logsumexp, dropout_p,
          seed, offset, mask_type, bias_needs_gradient, scale, key_splits, window_size, shared_storage);
    }
  }
  Call call = low_level_call(query, key, value, bias, query_starts, key_starts, dropout_p, scale);
  call.max_queries = max_queries;
  call.max_keys = max_keys;
  call.band = low_level_band(mask_type, window_size);
  const auto [grad_query, grad_key, grad_value] = low_level_gradients(query, key, value, shared_storage);
  const Tensor grad_bias = empty_gradients(call, {false, false, false, bias_needs_gradient}).bias;
  run_backward(
      call, {swap_heads_and_rows(out), logsumexp, {seed, offset}}, swap_heads_and_rows(grad_out),
      /*grad_logsumexp=*/{},
      {swap_heads_and_rows(grad_query), swap_heads_and_rows(grad_key), swap_heads_and_rows(grad_value), grad_bias});
  return {grad_query, grad_key, grad_value, grad_bias};
}

// A score is kept where its number exceeds the probability of dropout.
Tensor& fill_dropout_mask(Tensor& self, [[maybe_unused]] double dropout_p, int64_t seed, int64_t offset) {
  if constexpr (kWithCuda) {
    if (self.is_cuda() && !(is_enabled() && has_kernels_for(self)) && !(offset & kOffsetMark)) {
      return at::cuda::_fill_mem_eff_dropout_mask_(self, dropout_p, seed, offset);
    }
  }
  fill_dropout_uniforms(self, host_random_state(seed, offset), /*first_query=*/0);
  return self;
}

}  // namespace

void override_kernels(torch::Library& library) {
  library.impl("_scaled_dot_product_efficient_attention", TORCH_FN(top_level_forward));
  library.impl("_scaled_dot_product_efficient_attention_backward", TORCH_FN(top_level_backward));
  library.impl("_efficient_attention_forward", TORCH_FN(low_level_forward));
  library.impl("_efficient_attention_backward", TORCH_FN(low_level_backward));
  library.impl("_fill_mem_eff_dropout_mask_", TORCH_FN(fill_dropout_mask));
}

}  // namespace sdpa_memeff::ops
