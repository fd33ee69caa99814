// Autocast and autograd for the private ops. A pass through Python takes longer than the rest of a small call, so
// python/sdpa_memeff/_autograd.py gets only forward mode, torch.func and higher derivatives.
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "ops/arguments.h"
#include "ops/python_hooks.h"
#include "ops/saved_mask.h"

namespace sdpa_memeff::ops {
namespace {

// Places among the forward op's arguments. The backward op ends with those before the last.
enum Argument {
  kQuery,
  kKey,
  kValue,
  kMask,
  kBias,
  kQueryStarts,
  kFirstOption = 8,
  kWantsLogsumexp = 16,
  kArgumentCount
};
constexpr size_t kResultCount = 4;

c10::IValue* forward_arguments(c10::Stack& stack) { return &stack[stack.size() - kArgumentCount]; }

void call_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack& stack) {
  const at::AutoDispatchBelowAutograd guard;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, &stack);
}

torch::autograd::variable_list pop_results(c10::Stack& stack) {
  torch::autograd::variable_list results;
  for (c10::IValue& result : torch::jit::pop(stack, kResultCount)) results.push_back(std::move(result).toTensor());
  return results;
}

}  // namespace

// Users see this name, as that of a result's grad_fn.
struct Attention : torch::autograd::Function<Attention> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;
  static constexpr bool is_traceable = true;

  // The tensors are on the stack too. They are named here because they get gradients.
  static Tensors forward(Context* context, const at::Tensor&, const at::Tensor&, const at::Tensor&,
                         const std::optional<at::Tensor>&, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         c10::Stack* stack) {
    const c10::IValue* arguments = forward_arguments(*stack);
    Tensors saved;
    for (const c10::IValue& tensor : Arguments(arguments, kFirstOption)) {
      saved.push_back(tensor.isNone() ? at::Tensor() : tensor.toTensor());
    }
    context->saved_data["options"] =
        c10::ivalue::Tuple::create(std::vector(arguments + kFirstOption, arguments + kWantsLogsumexp));
    call_below_autograd(op, keys, *stack);
    const Tensors results = pop_results(*stack);
    saved.insert(saved.end(), results.begin(), results.end());
    context->save_for_backward(std::move(saved));
    context->set_materialize_grads(false);
    return results;
  }

  static Tensors backward(Context* context, const Tensors& grads) {
    static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("sdpa_memeff::attention_backward", "");
    const Tensors saved = context->get_saved_variables();
    const auto results = saved.begin() + kFirstOption;
    const auto needs = [&](int input) { return context->needs_input_grad(input); };

    c10::Stack stack{grads[0].defined() ? grads[0] : at::zeros_like(results[0]), if_defined(grads[1])};
    stack.insert(stack.end(), results, saved.end());
    stack.emplace_back(c10::List<bool>({needs(0), needs(1), needs(2), saved[kBias].defined() && needs(3)}));
    std::transform(saved.begin(), results, std::back_inserter(stack), if_defined);
    const auto& options = context->saved_data["options"].toTupleRef().elements();
    stack.insert(stack.end(), options.begin(), options.end());
    op.callBoxed(stack);

    Tensors gradients = pop_results(stack);
    gradients.resize(7);  // One for each argument of forward().
    return gradients;
  }
};

namespace {

// Autograd can save neither a mask that its caller may change, nor the offsets of a mask object from inference mode.
void take_over_masks(c10::IValue* arguments) {
  take_over_mask(arguments[kMask], Arguments(arguments, kMask), /*may_pack=*/arguments[kQueryStarts].isNone());
  for (c10::IValue* offsets = arguments + kQueryStarts; offsets != arguments + kFirstOption; ++offsets) {
    if (offsets->isTensor() && offsets->toTensor().is_inference()) *offsets = offsets->toTensor().clone();
  }
}

void forward_with_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  c10::IValue* arguments = forward_arguments(*stack);
  const Arguments tensors(arguments, kFirstOption);
  if (!wants_any_derivative(tensors)) return call_below_autograd(op, keys, *stack);
  arguments[kWantsLogsumexp] = true;
  if (wants_gradient(tensors)) take_over_masks(arguments);
  if (wants_tangent(tensors) || under_transform()) return call_python("sdpa_memeff::derive_attention", *stack);

  const auto own = [&](Argument place) -> at::Tensor { return arguments[place].toTensor(); };
  const std::optional<at::Tensor> bias = arguments[kBias].toOptional<at::Tensor>();
  for (at::Tensor& result : Attention::apply(own(kQuery), own(kKey), own(kValue), bias, op, keys, stack)) {
    stack->emplace_back(std::move(result));
  }
}

void backward_with_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  if (wants_any_derivative(torch::jit::last(*stack, op.schema().arguments().size()))) {
    return call_python("sdpa_memeff::derive_attention_backward", *stack);
  }
  call_below_autograd(op, keys, *stack);
}

// Unlike SDPA's mask, a float32 bias keeps its precision and is not copied. Autocast's cache is left out, because it
// misses a leaf's in-place updates.
template <c10::DeviceType kDevice>
void forward_with_autocast(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  for (const Argument place : {kQuery, kKey, kValue, kBias}) {
    c10::IValue& argument = forward_arguments(*stack)[place];
    if (argument.isNone() || !at::autocast::is_eligible(argument.toTensor(), kDevice)) continue;
    const at::ScalarType own = argument.toTensor().scalar_type(), wanted = at::autocast::get_autocast_dtype(kDevice);
    if (own == wanted || (place == kBias && own == at::kFloat)) continue;
    check_storage_if_plain(op.schema().arguments()[place].name().c_str(), argument.toTensor());
    argument = argument.toTensor().to(wanted);
  }
  op.callBoxed(stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(sdpa_memeff, Autograd, library) {
  library.impl("attention", torch::CppFunction::makeFromBoxedFunction<forward_with_autograd>());
  library.impl("attention_backward", torch::CppFunction::makeFromBoxedFunction<backward_with_autograd>());
}

TORCH_LIBRARY_IMPL(sdpa_memeff, AutocastCPU, library) {
  library.impl("attention", torch::CppFunction::makeFromBoxedFunction<forward_with_autocast<c10::kCPU>>());
}

TORCH_LIBRARY_IMPL(sdpa_memeff, AutocastCUDA, library) {
  library.impl("attention", torch::CppFunction::makeFromBoxedFunction<forward_with_autocast<c10::kCUDA>>());
}

}  // namespace sdpa_memeff::ops
