// sdpa_memeff::attention and its backward pass carry what PyTorch's ops have no room for: a mask beside a bias, any
// band, ranges, pages, score functions, and a gradient through the logsumexp. Their fake kernels and vmap rules are in
// Python.
#include "ops/arguments.h"
#include "ops/launch.h"

namespace sdpa_memeff::ops {
namespace {

// A fake kernel cannot know whether a graph will be captured, so the seed and the offset are always on the query's
// device. Putting a number there takes a launch, which a call without dropout is spared: it returns them empty.
at::Tensor returned_state(const Backend& backend, const at::Tensor& state, const Call& call) {
  if (call.dropout_p == 0) return backend.empty({0}, {1}, at::kLong);
  if (state.device() == call.query.device()) return state;
  return backend.empty({}, {}, at::kLong).fill_(*state.const_data_ptr<int64_t>());
}

void private_forward(const c10::OperatorHandle& op, c10::Stack* stack) {
  const Arguments arguments(op, *stack);
  const Call call = unbox_call(arguments);
  const OnDevice backend(call.query.device());
  const auto [out, logsumexp, random] =
      run_forward(*backend, call, {.keep_logsumexp = arguments["wants_logsumexp"].toBool()});
  give_results(arguments, *stack, out, logsumexp, returned_state(*backend, random.seed, call),
               returned_state(*backend, random.offset, call));
}

void private_backward(const c10::OperatorHandle& op, c10::Stack* stack) {
  const Arguments arguments(op, *stack);
  const Call call = unbox_call(arguments);
  TORCH_CHECK(!call.paged(), "sdpa_memeff: attention over a paged cache (block_table) has no backward pass");
  const auto inputs = unbox<BackwardInputs>(arguments["grad_out"]);
  const OnDevice backend(call.query.device());
  const Gradients gradients = empty_gradients(*backend, call, inputs.needed);
  run_backward(*backend, call, inputs, gradients);
  give_results(arguments, *stack);
  push_all(*stack, gradients);
}

void check_for_python(const c10::OperatorHandle& op, c10::Stack* stack) {
  const Arguments arguments(op, *stack);
  check_call_without_data(unbox_call(arguments));
  give_results(arguments, *stack);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sdpa_memeff, library) {
  using enum c10::DispatchKey;
  const std::string call = declare<Call>(), backward_call = c10::str(declare<BackwardInputs>(), ", ", call);
  const char* four_tensors = ") -> (Tensor, Tensor, Tensor, Tensor)";
  const char* five_tensors = ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)";
  // The logsumexp is empty unless it is wanted, by the caller or by autograd.
  library.def(c10::str("attention(", call,
                       ", *, bool wants_logsumexp=True) -> (Tensor out, Tensor logsumexp, Tensor seed, Tensor offset)")
                  .c_str(),
              {at::Tag::nondeterministic_seeded, at::Tag::pt2_compliant_tag});
  library.def(c10::str("attention_backward(", backward_call, five_tensors).c_str(), {at::Tag::pt2_compliant_tag});
  library.def(c10::str("check_attention(", call, ") -> ()").c_str());
  library.def(c10::str("derive_attention(Tensor?[] results, ", call, four_tensors).c_str());
  library.def(c10::str("derive_attention_backward(Tensor?[] results, ", backward_call, five_tensors).c_str());
  library.def("launches() -> (int, int)", [] { return std::tuple(forward_launches.load(), backward_launches.load()); });

  implement<check_for_python>(library, "check_attention", {CompositeImplicitAutograd});
  // CUDA is registered in every build, so that a build without its kernels can say how to get them.
  implement<private_forward>(library, "attention", {CPU, CUDA});
  implement<private_backward>(library, "attention_backward", {CPU, CUDA});
}

}  // namespace sdpa_memeff::ops
