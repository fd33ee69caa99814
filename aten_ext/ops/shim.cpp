// Our aten::scaled_dot_product_attention. It runs at trace time too, so it uses symbolic sizes only, and it emits
// PyTorch's own efficient op, which autograd, the compiler, DTensor and context parallelism already understand.
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/scaled_dot_product_attention_compositeimplicitautograd_dispatch.h>

#include "ops/folding.h"
#include "ops/masks.h"
#include "ops/output_layout.h"
#include "ops/python_hooks.h"
#include "ops/routing.h"
#include "ops/saved_mask.h"
#include "ops/switch.h"

namespace sdpa_memeff::ops {
namespace {

// --- What callers of PyTorch's math backend may count on, since it saves only tensors of its own making

// Autograd refuses to save a tensor from inference mode.
at::Tensor savable(const at::Tensor& rows) { return is_plain(rows) && rows.is_inference() ? rows.clone() : rows; }

// Autograd forbids some changes to a view. One with a gradient has to stay a view, so that it sees every change.
at::Tensor without_base(at::Tensor out) {
  return out.is_view() && is_concrete(out) && !out.requires_grad() && !has_tangent(out) ? out.detach() : std::move(out);
}

// --- The call

at::Tensor emit_efficient_op(const UserCall& call, c10::SymIntArrayRef leading) {
  Call unfolded = call.as_call();
  if (unfolded.bias.defined()) unfolded.bias = savable_mask(call);
  const Folding folding(std::move(unfolded), leading);
  Call folded = folding.fold();
  at::Tensor &query = folded.query, &key = folded.key, &value = folded.value;
  const bool trains = call.may_need_gradients();
  std::optional<at::Tensor> mask;
  if (call.mask.defined()) mask = prepare_mask(folded.mask.defined() ? folded.mask : folded.bias, query, key, trains);
  if (trains) {
    for (at::Tensor* rows : {&query, &key, &value}) *rows = savable(*rows);
  }

  // Whoever watches the op expects the strides that its meta kernel gives, so then the output is copied afterwards.
  const std::optional<OutputLayout> layout = OutputLayout::of_stock(call, leading);
  const bool writes_in_place =
      layout && !under_mode() && is_concrete(query) && is_plain(key) && is_plain(value) && (!mask || is_plain(*mask));
  const at::DimVector strides = writes_in_place ? layout->folded_strides(query) : at::DimVector();
  const HandoffScope handoff({.kernel = Kernel::ours, .query = query.unsafeGetTensorImpl(), .out_strides = strides});
  const at::Tensor out = folding.unfold(std::get<0>(at::_scaled_dot_product_efficient_attention(
      query, key, value, mask, trains, call.dropout_p, call.is_causal, call.scale)));
  return without_base(layout ? layout->apply(out) : out);
}

at::Tensor shim(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                const std::optional<at::Tensor>& attn_mask, double dropout_p, bool is_causal,
                std::optional<double> scale, bool enable_gqa) {
  const UserCall call{query, key, value, or_undefined(attn_mask), dropout_p, is_causal, scale, enable_gqa};
  const auto [route, leading] = decide_route(call);
  if (switches.observed.load(std::memory_order_relaxed)) report_call(call, route);
  if (route.ours) return emit_efficient_op(call, leading);
  // PyTorch lays nested tensors end to end for the efficient op, which we can then run.
  const HandoffScope handoff({.kernel = query.is_nested() ? Kernel::undecided : Kernel::stock});
  return at::compositeimplicitautograd::scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal,
                                                                     scale, enable_gqa);
}

}  // namespace

void override_composite(torch::Library& library) { library.impl("scaled_dot_product_attention", TORCH_FN(shim)); }

}  // namespace sdpa_memeff::ops
