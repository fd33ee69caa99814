// Our kernels, derivatives and meta kernels for PyTorch's efficient attention ops. These can be reached without the
// shim, so they take any strides.
#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/function.h>

#include "ops/efficient_op.h"
#include "ops/launch.h"
#include "ops/python_hooks.h"
#include "ops/routing.h"
#include "ops/saved_mask.h"
#include "ops/switch.h"

namespace sdpa_memeff::ops {
namespace {

// Replaces one of PyTorch's kernels, and can still run it.
class Override : public c10::OperatorKernel {
 public:
  // PyTorch has no kernels for these ops on the CPU.
  Override(const c10::OperatorHandle& op, c10::DispatchKey key) {
    if (key != c10::DispatchKey::CPU) stock_.emplace(op.getComputedKernelForDispatchKey(key));
  }

 protected:
  std::optional<c10::SafeKernelFunction> stock_;
};

// --- Kernels

void efficient_forward(const EfficientOp& op) {
  const Call call = op.call();
  const ForwardOptions options{.keep_logsumexp = op["compute_log_sumexp"].toBool(),
                               .empty_logsumexp = 0,  // As PyTorch has it.
                               .out_strides = HandoffScope::out_strides(call.query)};
  const auto [out, logsumexp, random] = run_forward(*OnDevice(call.query.device()), call, options);
  op.give_forward_results(call, {out, logsumexp, random.seed, random.offset});
}

// As the meta says: like the inputs, or as three slices of one [batch, rows, 3, heads, channels] tensor.
Gradients empty_low_level_gradients(const EfficientOp& op, const at::Tensor& grad_bias) {
  const at::Tensor &query = op.tensor("query"), &key = op.tensor("key"), &value = op.tensor("value");
  if (!op["shared_storage_dqdkdv"].toBool()) {
    return {at::empty_like(query), at::empty_like(key), at::empty_like(value), grad_bias};
  }
  TORCH_CHECK(key.sizes() == query.sizes() && value.sizes() == query.sizes(),
              "sdpa_memeff: shared_storage_dqdkdv needs query, key and value of one shape");
  const at::Tensor all = query.new_empty({query.size(0), query.size(1), 3, query.size(2), query.size(3)});
  return {all.select(2, 0), all.select(2, 1), all.select(2, 2), grad_bias};
}

// An output with its heads outside its rows stands in for math's, or for flash's or cuDNN's on inputs of that layout,
// and their gradients are contiguous. Only PyTorch's own autograd node may get those: a graph expects the meta's.
bool wants_contiguous_gradients(const at::Tensor& out) {
  if (out.dim() != 4 || out.stride(1) < out.stride(2) || under_mode()) return false;
  const auto node = torch::autograd::get_current_node();
  return node && node->name() == "ScaledDotProductEfficientAttentionBackward0";
}

Gradients efficient_backward(const EfficientOp& op) {
  if (!op.tensor("grad_out_").defined()) return {};
  const Call call = op.call();
  const BackwardInputs inputs = op.backward_inputs();
  const OnDevice backend(call.query.device());
  // The meta promises dQ, dK and dV whatever is needed, and context parallelism adds up all three.
  const bool top_level = !op.is_low_level();
  const bool contiguous = top_level && wants_contiguous_gradients(inputs.out), by_rows = top_level && !contiguous;
  Gradients results = empty_gradients(*backend, call, {by_rows, by_rows, by_rows, inputs.needed[3]});
  if (contiguous) {
    const auto like = [](const at::Tensor& t) { return at::empty_like(t, at::MemoryFormat::Contiguous); };
    results = {like(call.query), like(call.key), like(call.value), results[3]};
  }
  if (!top_level) results = empty_low_level_gradients(op, results[3]);
  Gradients computed = op.swap_layout(results);
  for (size_t place = 0; place < inputs.needed.size(); ++place) {
    if (!inputs.needed[place] && computed[place].defined()) std::exchange(computed[place], {}).zero_();
  }
  run_backward(*backend, call, inputs, computed);
  return results;
}

struct KernelOverride final : Override {
  using Override::Override;

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, c10::Stack* stack) {
    const EfficientOp op(handle, *stack);
    if (stock_ && !runs_on_our_kernel(op)) return run_stock(handle, keys, *stack);
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    if (!op.is_backward()) return efficient_forward(op);
    const Gradients gradients = efficient_backward(op);
    give_results(op, *stack, gradients[0], gradients[1], gradients[2], gradients[3]);
  }

  void run_stock(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, c10::Stack& stack) const {
    const EfficientOp op(handle, stack);
    if (!op.is_backward()) check_stock_may_run(handle);
    // Left uninitialised without dropout, the offset could hold the mark from an earlier call of ours.
    const bool clears_offset = op.is_low_level() && !op.is_backward() && op["dropout_p"].toDouble() == 0;
    const size_t first_result = stack.size() - op.size();
    const HandoffScope handoff({.kernel = Kernel::stock});  // PyTorch's top-level kernel calls the low-level op.
    stock_->callBoxed(handle, keys, &stack);
    if (!clears_offset) return;
    const at::Tensor& offset = stack[first_result + 3].toTensor();
    if (offset.is_cpu()) offset.zero_();
  }
};

// --- Derivatives. PyTorch's formulas serve the common case at the least host time.

// None supports forward mode, the backward ops have none at all, and the low-level one forgets two arguments.
bool stock_formula_fails(const EfficientOp& op) {
  if (op.is_backward()) return op.want_any_derivative();
  const bool forgets = op.is_low_level() && !(op["seqlen_k"].isNone() && op["window_size"].isNone());
  return op.want_tangent() || (forgets && op.want_gradient());
}

// PyTorch's ops have no gradient through the logsumexp, and return a 0-dim seed and offset even without dropout.
void forward_through_private_op(const EfficientOp& op) {
  static const c10::OperatorHandle private_op = find_op("sdpa_memeff::attention");
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const Call call = op.call();
  c10::Stack stack;
  box(stack, call);
  stack.emplace_back(/*wants_logsumexp=*/true);
  private_op.callBoxed(stack);
  auto [out, logsumexp, seed, offset] = pop_results(stack);
  logsumexp = op["compute_log_sumexp"].toBool() ? logsumexp.detach() : logsumexp.detach().slice(-1, 0, 0);
  const auto state = [&](const at::Tensor& own) { return call.dropout_p > 0 ? own : own.new_zeros({}); };
  op.give_forward_results(call, {out, logsumexp.masked_fill(logsumexp.isneginf(), 0), state(seed), state(offset)});
}

// Runs PyTorch's op itself, which DTensor can shard and which knows whose forward pass it follows.
void backward_with_derivatives(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, c10::Stack& stack) {
  const EfficientOp op(handle, stack);
  const Call call = op.call();
  const BackwardInputs inputs = op.backward_inputs();
  const FourTensors given = call_below_autograd(handle, keys, stack);
  Gradients results;
  {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    results = op.swap_layout(Gradients{given[0], given[1], given[2], given[3]});
  }
  results = op.swap_layout(with_derivatives(results, inputs, call));
  push_all(stack, std::span(results).first(given.size()));
}

struct DerivativeOverride final : Override {
  using Override::Override;

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, c10::Stack* stack) {
    const EfficientOp op(handle, *stack);
    const at::Tensor& first = tensor_of(op.front());  // The query, or the output's gradient.
    if (stock_formula_fails(op) && first.defined() && has_kernels_for(first) &&
        (is_enabled() || (op.is_backward() && is_our_backward(op)))) {
      return op.is_backward() ? backward_with_derivatives(handle, keys, *stack) : forward_through_private_op(op);
    }
    if (!op.is_backward() && !op.is_low_level() && is_bool(op.mask()) && op.want_gradient() && has_kernels_for(first)) {
      take_over_mask(op.mask(), op, /*may_pack=*/true);
    }
    stock_->callBoxed(handle, keys, stack);
  }
};

// --- Meta kernels

// One meta tensor among its arguments sends an op here, from where it would return uninitialised memory on the device
// of a real query. A shape-only call may still have its offsets and its seed on the CPU, and fake tensors check their
// own devices.
struct MetaOverride final : Override {
  using Override::Override;

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const Arguments arguments(op, *stack);
    const auto is_fake = [](const at::Tensor& t) { return t.key_set().has(c10::DispatchKey::Python); };
    const auto is_real = [](const at::Tensor& t) { return !t.is_meta() && t.is_floating_point() && t.dim() > 0; };
    TORCH_CHECK(arguments.any_tensor(is_fake) || !arguments.any_tensor(is_real),
                "sdpa_memeff: expected all tensors on one device, but only some are on meta");
    stock_->callBoxed(op, keys, stack);
  }
};

template <class Functor>
void override_with(torch::Library& library, c10::DispatchKey key) {
  for (const char* name :
       {"aten::_scaled_dot_product_efficient_attention", "aten::_scaled_dot_product_efficient_attention_backward",
        "aten::_efficient_attention_forward", "aten::_efficient_attention_backward"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Functor>(find_op(name), key)));
  }
}

}  // namespace

void override_kernels(torch::Library& library, c10::DispatchKey key) { override_with<KernelOverride>(library, key); }
void override_derivatives(torch::Library& library, c10::DispatchKey key) {
  override_with<DerivativeOverride>(library, key);
}
void override_metas(torch::Library& library) { override_with<MetaOverride>(library, c10::DispatchKey::Meta); }

}  // namespace sdpa_memeff::ops
