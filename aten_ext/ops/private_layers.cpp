// Autocast and autograd for the private ops. A pass through Python takes longer than the rest of a small call, so
// python/sdpa_memeff/_torch/autograd.py gets only forward mode, torch.func and higher derivatives.
#include <ATen/autocast_mode.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/checks.h"
#include "ops/python_hooks.h"
#include "ops/saved_mask.h"

namespace sdpa_memeff::ops {

// Users see this name, as that of a result's grad_fn.
struct Attention : torch::autograd::Function<Attention> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;
  static constexpr bool is_traceable = true;

  // The tensors are on the stack too. They are named here because they get gradients.
  static Tensors forward(Context* context, const at::Tensor&, const at::Tensor&, const at::Tensor&,
                         const std::optional<at::Tensor>&, const std::optional<at::Tensor>&,
                         const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    Tensors saved;
    std::vector<c10::IValue> others;  // None for each tensor.
    for (const c10::IValue& argument : Arguments(op, *stack).first(std::tuple_size_v<decltype(Call::kFields)>)) {
      saved.push_back(argument.isTensor() ? argument.toTensor() : at::Tensor());
      others.push_back(argument.isTensor() ? c10::IValue() : argument);
    }
    const FourTensors results = call_below_autograd(op, keys, *stack);
    saved.insert(saved.end(), results.begin(), results.end());
    context->save_for_backward(std::move(saved));
    context->saved_data["others"] = c10::ivalue::Tuple::create(std::move(others));
    context->set_materialize_grads(false);
    return {results.begin(), results.end()};
  }

  static Tensors backward(Context* context, const Tensors& grads) {
    static const c10::OperatorHandle op = find_op("sdpa_memeff::attention_backward");
    const Tensors saved = context->get_saved_variables();
    std::vector<c10::IValue> arguments = context->saved_data["others"].toTupleRef().elements().vec();
    for (size_t place = 0; place < arguments.size(); ++place) {
      if (saved[place].defined()) arguments[place] = saved[place];
    }
    const Call call = unbox<Call>(arguments.front());
    const at::Tensor* results = &saved[arguments.size()];
    const auto needs = [&](int input) { return context->needs_input_grad(input); };

    c10::Stack stack;
    box(stack, BackwardInputs{.grad_out = grads[0].defined() ? grads[0] : at::zeros_like(results[0]),
                              .grad_logsumexp = grads[1],
                              .out = results[0],
                              .logsumexp = results[1],
                              .seed = results[2],
                              .offset = results[3],
                              .needed = {needs(0), needs(1), needs(2), call.bias.defined() && needs(3)}});
    box(stack, call);
    op.callBoxed(stack);
    const auto [grad_query, grad_key, grad_value, grad_bias, grad_sinks] = pop_results<Gradients>(stack);
    return {grad_query, grad_key, grad_value, grad_bias,
            grad_sinks, {},       {},         {}};  // One for each argument of forward().
  }
};

namespace {

void refuse_learned_slopes(const Arguments& arguments) {
  const at::Tensor& slopes = arguments.tensor("alibi_slopes");
  TORCH_CHECK(!slopes.defined() || !(needs_gradient(slopes) || has_tangent(slopes)),
              "sdpa_memeff: alibi_slopes get no derivative. Detach them, or learn them through a bias");
}

// Autograd can save neither a mask that its caller may change, nor the tensors of a mask object from inference mode.
void take_over_masks(const Arguments& arguments) {
  if (is_bool(arguments["mask"]))
    take_over_mask(arguments["mask"], arguments, /*may_pack=*/arguments["query_starts"].isNone());
  for (const char* name :
       {"mask", "query_starts", "key_starts", "key_counts", "key_ranges", "alibi_slopes", "block_table"}) {
    const at::Tensor& tensor = arguments.tensor(name);
    if (tensor.defined() && tensor.is_inference()) arguments[name] = tensor.clone();
  }
}

void forward_with_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const Arguments arguments(op, *stack);
  if (!arguments.want_any_derivative()) return push_all(*stack, call_below_autograd(op, keys, *stack));
  refuse_learned_slopes(arguments);
  arguments["wants_logsumexp"] = true;
  if (arguments.want_gradient()) take_over_masks(arguments);
  const Call call = unbox_call(arguments);
  if (arguments.want_tangent() || under_transform()) {
    return push_all(*stack, with_derivatives(call_below_autograd(op, keys, *stack), call));
  }
  push_all(*stack, Attention::apply(call.query, call.key, call.value, if_defined(call.bias), if_defined(call.sinks), op,
                                    keys, stack));
}

void backward_with_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const Arguments arguments(op, *stack);
  if (!arguments.want_any_derivative()) return push_all(*stack, call_below_autograd<Gradients>(op, keys, *stack));
  refuse_learned_slopes(arguments);
  const Call call = unbox_call(arguments);
  const auto inputs = unbox<BackwardInputs>(arguments["grad_out"]);
  push_all(*stack, with_derivatives(call_below_autograd<Gradients>(op, keys, *stack), inputs, call));
}

// Unlike SDPA's mask, a float32 bias keeps its precision and is not copied. Autocast's cache is left out, because it
// misses a leaf's in-place updates.
template <c10::DeviceType kDevice>
void forward_with_autocast(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  const Arguments arguments(op, *stack);
  for (const std::string_view name : {"query", "key", "value", "bias"}) {
    const at::Tensor& tensor = arguments.tensor(name);
    if (!tensor.defined() || !at::autocast::is_eligible(tensor, kDevice)) continue;
    const at::ScalarType wanted = at::autocast::get_autocast_dtype(kDevice);
    if (tensor.scalar_type() == wanted || (name == "bias" && tensor.scalar_type() == at::kFloat)) continue;
    check_storage_if_plain(name.data(), tensor);
    arguments[name] = tensor.to(wanted);
  }
  op.callBoxed(stack);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sdpa_memeff, library) {
  using enum c10::DispatchKey;
  implement<forward_with_autograd>(library, "attention", {Autograd});
  implement<backward_with_autograd>(library, "attention_backward", {Autograd});
  for (const char* name : {"attend", "attention"}) {
    implement<forward_with_autocast<c10::kCPU>>(library, name, {AutocastCPU});
    implement<forward_with_autocast<c10::kCUDA>>(library, name, {AutocastCUDA});
  }
}

}  // namespace sdpa_memeff::ops
