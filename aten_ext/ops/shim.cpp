// Our aten::scaled_dot_product_attention. It runs at trace time too, so it uses symbolic sizes only, and it emits
// PyTorch's own efficient op, which autograd, the compiler, DTensor and context parallelism already understand.
#include <ATen/core/Tensor.h>
#include <ATen/ops/_scaled_dot_product_efficient_attention.h>
#include <ATen/ops/scaled_dot_product_attention_compositeimplicitautograd_dispatch.h>

#include "ops/folding.h"
#include "ops/handoff.h"
#include "ops/launch.h"
#include "ops/masks.h"
#include "ops/output_layout.h"
#include "ops/python_hooks.h"
#include "ops/recomputation.h"
#include "ops/routing.h"
#include "ops/switch.h"

namespace sdpa_memeff::ops {
namespace {

struct Decision {
  Route route;
  at::SymDimVector leading;  // The output's sizes without its last two, if the call is ours.
};

Decision decide(const UserCall& call, bool enabled) {
  if (const std::optional<Route> route = rule_out(call, enabled)) return {*route, {}};
  at::SymDimVector leading = check_user_call(call);
  return {choose(call), std::move(leading)};
}

// The recomputation of a checkpoint goes to whoever ran the call in the forward pass.
Decision decide_with_dropout(const UserCall& call) {
  const DropoutCall dropout(call.query, call.key);
  const Precedent precedent = dropout.precedent();
  Decision decision = decide(call, precedent.enabled);
  if (precedent.ours && *precedent.ours != decision.route.ours) {
    decision.route = {*precedent.ours, "it recomputes a call with dropout, which went there in the forward pass"};
    if (decision.route.ours) decision.leading = check_user_call(call);
  }
  // Under vmap the dropout also depends on whose batching rule is in force.
  TORCH_CHECK(
      precedent.enabled == is_enabled() || !under_transform(),
      "sdpa_memeff: the backend was switched on or off between a checkpointed forward pass with dropout and its ",
      "recomputation under torch.func. Run the backward pass before switching");
  dropout.note(decision.route.ours, /*has_node=*/false);
  decision.route.to_stock_kernel = !decision.route.ours;
  return decision;
}

at::Tensor attend(const UserCall& call, c10::SymIntArrayRef leading) {
  const Folding folded(call, leading);
  const at::Tensor &query = folded.query, &key = folded.key;
  const bool trains = call.may_need_gradients();
  std::optional<at::Tensor> mask;
  if (folded.mask.defined()) mask = prepare_mask(folded.mask, query, key, trains);

  // Whoever watches the op expects the strides that its meta kernel gives, so then the output is copied afterwards.
  const std::optional<OutputLayout> layout = OutputLayout::of_stock(call, leading);
  const bool writes_in_place = layout && !under_mode() && is_concrete(query) && is_plain(key) &&
                               is_plain(folded.value) && (!mask || is_plain(*mask));
  const at::DimVector strides = writes_in_place ? layout->folded_strides(query) : at::DimVector();
  const HandoffScope handoff({.kernel = Kernel::ours, .query = query.unsafeGetTensorImpl(), .out_strides = strides});
  const at::Tensor out = folded.unfold(std::get<0>(at::_scaled_dot_product_efficient_attention(
      query, key, folded.value, mask, trains, call.dropout_p, call.is_causal, call.scale)));
  return layout ? layout->apply(out) : out;
}

at::Tensor shim(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                const std::optional<at::Tensor>& attn_mask, double dropout_p, bool is_causal,
                std::optional<double> scale, bool enable_gqa) {
  const UserCall call{query, key, value, or_undefined(attn_mask), dropout_p, is_causal, scale, enable_gqa};
  const Decision decision =
      dropout_p > 0 && is_within_reach(call) ? decide_with_dropout(call) : decide(call, is_enabled());
  if (switches.observed.load(std::memory_order_relaxed)) report_call(call, decision.route);
  if (decision.route.ours) return attend(call, decision.leading);
  const HandoffScope handoff({.kernel = decision.route.to_stock_kernel ? Kernel::stock : Kernel::undecided});
  return at::compositeimplicitautograd::scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal,
                                                                     scale, enable_gqa);
}

// Follows attend() up to the launch. Returns ours, reason, copies and plans.
std::tuple<bool, std::string, std::vector<std::string>, std::string> explain(
    const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, const std::optional<at::Tensor>& attn_mask,
    double dropout_p, bool is_causal, std::optional<double> scale, bool enable_gqa) {
  const UserCall call{query, key, value, or_undefined(attn_mask), dropout_p, is_causal, scale, enable_gqa};
  const auto [route, leading] = decide(call, is_enabled());
  if (!route.ours) return {false, route.reason, {}, "{}"};

  const Folding folded(call, leading);
  std::vector<std::string> copies;
  const auto note_copy = [&](const char* name, const at::Tensor& before, const at::Tensor& after) {
    if (before.defined() && !after.is_alias_of(before)) {
      copies.push_back(c10::str(name, " is copied to bring it to shape ", after.sizes()));
    }
  };
  note_copy("query", query, folded.query);
  note_copy("key", key, folded.key);
  note_copy("value", value, folded.value);
  note_copy("attn_mask", call.mask, folded.mask);
  at::Tensor mask = folded.mask;
  if (mask.defined() && needs_padding(mask)) {
    mask = empty_aligned_like(unexpanded(mask));
    copies.push_back(c10::str("attn_mask is padded to aligned rows, at shape ", mask.sizes()));
  }
  const std::string plans =
      describe_plans(efficient_call(folded.query, folded.key, folded.value, mask, dropout_p, is_causal, scale),
                     call.may_need_gradients(), copies);
  return {true, route.reason, copies, plans};
}

}  // namespace

void override_composite(torch::Library& library) { library.impl("scaled_dot_product_attention", TORCH_FN(shim)); }

TORCH_LIBRARY_FRAGMENT(sdpa_memeff, library) {
  library.def(
      "explain(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool is_causal, "
      "float? scale, bool enable_gqa) -> (bool, str, str[], str)",
      TORCH_FN(explain));
}

}  // namespace sdpa_memeff::ops
