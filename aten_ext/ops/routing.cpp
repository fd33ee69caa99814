#include "ops/routing.h"

#include <torch/library.h>

#include <algorithm>
#include <string>
#include <vector>

#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/python_hooks.h"
#include "ops/recomputation.h"
#include "ops/stock.h"
#include "ops/switch.h"

namespace sdpa_memeff::ops {
namespace {

// --- Calls of SDPA

plan::RouteFacts<c10::SymInt> facts_of(const UserCall& call) {
  const at::Tensor &query = call.query, &key = call.key, &value = call.value;
  return {.compute_capability = facts_about(query.device()).compute_capability(),
          .fp32 = query.scalar_type() == at::kFloat,
          .head_dim = query.sym_size(-1),
          .value_dim = value.sym_size(-1),
          .queries = query.sym_size(-2).maybe_as_int(),
          .keys = key.sym_size(-2).maybe_as_int(),
          .masked = call.mask.defined(),
          .dropout = call.dropout_p > 0,
          .trains = call.may_need_gradients(),
          .order = priority_order(call),
          .flash_enabled = is_switched_on(StockBackend::flash),
          .tuning = switches.tuning};
}

bool is_dense(const at::Tensor& tensor) {
  return !tensor.defined() || (!tensor.is_nested() && tensor.layout() == at::kStrided);
}

bool is_dense(const UserCall& call) {
  return is_dense(call.query) && is_dense(call.key) && is_dense(call.value) && is_dense(call.mask);
}

// Why we may not take the call, however well formed it is. Null if we may.
const char* obstacle(const UserCall& call, bool enabled, bool invariant) {
  if (!enabled) return "sdpa_memeff is disabled";
  if (!invariant && !is_switched_on(StockBackend::efficient)) return "the efficient backend is switched off";
  if (!is_dense(call)) return "PyTorch chooses the backend for nested and sparse tensors";
  if (!is_supported_dtype(call.query.scalar_type())) return "the dtype is not float32, float16 or bfloat16";
  if (find_device(call.query.device())) return nullptr;
  return call.query.is_cuda() ? "this build has no kernels for the GPU"
                              : "the device is neither the CPU nor a CUDA GPU";
}

// --- Calls of the efficient ops

// A graph that was traced through the shim outlives disable(), and may hold a top-level call that only we can run.
bool needs_our_kernel(const EfficientOp& op) {
  const at::Tensor &query = op.tensor("query"), &key = op.tensor("key"), &value = op.tensor("value");
  if (op.is_low_level() || query.dim() != 4 || key.dim() != 4 || value.dim() != 4) return false;
  const auto has_odd_rows = [](const at::Tensor& t) {
    return t.stride(3) != 1 || t.size(3) * t.element_size() % kRowAlignment != 0;
  };
  if (has_odd_rows(query) || has_odd_rows(key) || has_odd_rows(value)) return true;
  if (key.size(1) != query.size(1) && !kStockEfficientGroupsHeads) return true;
  const at::Tensor& bias = tensor_of(op.mask());
  return bias.defined() && (bias.scalar_type() != query.scalar_type() ||
                            !bias.sizes().equals({query.size(0), query.size(1), query.size(2), key.size(2)}));
}

// A call that has not come through the shim, as from a compiled graph, may be a recomputation too.
bool is_our_forward(const EfficientOp& op) {
  if (HandoffScope::kernel() != Kernel::undecided) return HandoffScope::kernel() == Kernel::ours;
  const NotedCall call(op.tensor("query"), op.tensor("key"), /*draws=*/op["dropout_p"].toDouble() > 0);
  const Precedent precedent = call.precedent();
  const bool ours = precedent.ours.value_or(precedent.enabled);
  call.note(precedent.enabled, ours, /*has_node=*/at::GradMode::is_enabled());
  return ours;
}

// The dropout streams differ, so a backward pass goes to whoever ran its forward pass, whatever the switch says now.
// Where the offset does not tell, our kernel still checks its mark.
bool is_our_offset(const at::Tensor& offset, bool has_dropout) {
  if (!offset.defined() || !is_plain(offset) || offset.scalar_type() != at::kLong || offset.numel() != 1) {
    return was_enabled();
  }
  check_storage("the offset", offset);
  if (!offset.is_cpu()) return offset.storage().nbytes() == kCapturedStateBytes || was_enabled();
  // Without dropout, a forward pass from before the first enable() left its offset uninitialised.
  const auto bits = static_cast<uint64_t>(*offset.const_data_ptr<int64_t>());
  return (has_dropout ? bits & kOffsetMark : bits) == kOffsetMark;
}

// For a call with a mask object and dropout, which does not pass through the shim unless it is left to PyTorch.
bool keeps_structure(const at::Tensor& query, const at::Tensor& key, bool by_flags) {
  if (!has_kernels_for(query)) return by_flags;
  const NotedCall call(query, key, /*draws=*/true, Question::structure);
  const Precedent precedent = call.precedent();
  const bool keeps = precedent.ours.value_or(by_flags);
  call.note(precedent.enabled, keeps, /*has_node=*/false);
  return keeps;
}

void pass_unless_invariant(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  check_stock_may_run(op);
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect),
                     stack);
}

// For tests without a GPU: the route of a call on a device that need not exist. `inference` and `training` list the
// backends that accept it. Returns ours, and the backend that PyTorch would choose.
std::tuple<bool, std::string> route_of_facts(int64_t compute_capability, bool fp32, int64_t head_dim, int64_t value_dim,
                                             int64_t queries, int64_t keys, bool masked, bool dropout, bool trains,
                                             const std::vector<std::string>& order, bool flash_enabled,
                                             const std::vector<std::string>& inference,
                                             const std::vector<std::string>& training) {
  TORCH_CHECK(order.size() == 4, "sdpa_memeff: expected an order of 4 backends");
  plan::RouteFacts<int64_t> facts{.compute_capability = static_cast<int>(compute_capability),
                                  .fp32 = fp32,
                                  .head_dim = head_dim,
                                  .value_dim = value_dim,
                                  .queries = queries,
                                  .keys = keys,
                                  .masked = masked,
                                  .dropout = dropout,
                                  .trains = trains,
                                  .flash_enabled = flash_enabled,
                                  .tuning = switches.tuning};
  std::ranges::transform(order, facts.order.begin(), backend_named);
  const auto accepts = [&](StockBackend backend, bool with_gradients) {
    return std::ranges::count(with_gradients ? training : inference, backend, backend_named) > 0;
  };
  return {plan::choose_route(facts, accepts).ours, name_of(plan::stock_choice(facts.order, accepts, trains))};
}

}  // namespace

Decision foresee_route(const UserCall& call, bool enabled) {
  const bool invariant = is_batch_invariant() && !call.query.device().is_meta();
  if (const char* reason = obstacle(call, enabled, invariant)) {
    TORCH_CHECK(!invariant, "sdpa_memeff: cannot make this call batch-invariant, because ", reason);
    return {{.ours = false, .reason = reason}};
  }
  at::SymDimVector leading = check_user_call(call);
  if (invariant) return {{.ours = true, .reason = "batch invariance is on"}, std::move(leading)};
  const auto accepts = [&](StockBackend backend, bool trains) { return stock_accepts(call, backend, trains); };
  return {plan::choose_route(facts_of(call), accepts), std::move(leading)};
}

// The recomputation of a checkpoint goes to whoever ran the call in the forward pass.
Decision decide_route(const UserCall& call) {
  const bool draws = call.dropout_p > 0 && is_dense(call) && has_kernels_for(call.query);
  const NotedCall noted(call.query, call.key, draws);
  const Precedent precedent = noted.precedent();
  Decision decision = foresee_route(call, precedent.enabled);
  if (precedent.ours && *precedent.ours != decision.route.ours) {
    decision.route = {*precedent.ours, "it recomputes a call with dropout, which went there in the forward pass"};
    if (decision.route.ours) decision.leading = check_user_call(call);
  }
  // Under vmap the dropout also depends on whose batching rule is in force.
  TORCH_CHECK(
      !draws || !under_transform() || precedent.enabled == is_enabled(),
      "sdpa_memeff: the backend was switched on or off between a checkpointed forward pass with dropout and its ",
      "recomputation under torch.func. Run the backward pass before switching");
  noted.note(precedent.enabled, decision.route.ours, /*has_node=*/false);
  if (draws && is_tracing()) report_traced_dropout(precedent.enabled);
  return decision;
}

bool is_our_backward(const EfficientOp& op) {
  return is_our_offset(op.tensor("philox_offset"), op["dropout_p"].toDouble() > 0);
}

bool runs_on_our_kernel(const EfficientOp& op) {
  if (!has_kernels_for(op.tensor("query"))) return false;
  return (op.is_backward() ? is_our_backward(op) : is_our_forward(op)) || needs_our_kernel(op);
}

void check_stock_may_run(const c10::OperatorHandle& op) {
  TORCH_CHECK(!is_batch_invariant(),
              "sdpa_memeff: cannot make this call batch-invariant, because it has reached "
              "PyTorch's own kernel for ",
              op.schema().name(),
              ". Export a program inside batch_invariant(), and use "
              "sdpa_memeff.masks in place of torch.nn.attention.bias");
}

// An exported graph may hold these, and PyTorch's mask objects call them past the shim.
void override_fused_ops(torch::Library& library) {
  for (const char* name : {"_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_for_cpu",
                           "_scaled_dot_product_cudnn_attention"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<pass_unless_invariant>());
  }
}

TORCH_LIBRARY_FRAGMENT(sdpa_memeff, library) {
  library.def(
      "route(int compute_capability, bool fp32, int head_dim, int value_dim, int queries, int keys, bool masked, "
      "bool dropout, bool trains, str[] order, bool flash_enabled, str[] inference, str[] training) -> (bool, str)",
      &route_of_facts);
  library.def("is_our_offset(Tensor offset, bool has_dropout) -> bool", &is_our_offset);
  library.def("keeps_structure(Tensor query, Tensor key, bool by_flags) -> bool", &keeps_structure);
}

}  // namespace sdpa_memeff::ops
