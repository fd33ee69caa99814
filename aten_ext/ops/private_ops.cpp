// sdpa_memeff::attention and its backward pass carry what PyTorch's ops have no room for: a mask beside a bias, any
// band, and a gradient through the logsumexp. Their fake kernels and vmap rules are in Python.
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "ops/launch.h"
#include "ops/masks.h"

namespace sdpa_memeff::ops {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;
using OptionalInt = std::optional<int64_t>;
using FourTensors = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// Each op takes the arguments of make_call().
constexpr const char* kCallSchema =
    "Tensor query, Tensor key, Tensor value, Tensor? mask=None, Tensor? bias=None, Tensor? query_starts=None, "
    "Tensor? key_starts=None, Tensor? key_counts=None, SymInt? max_queries=None, SymInt? max_keys=None, "
    "SymInt? before=None, SymInt? after=None, bool bottom_right=False, float dropout_p=0., float? scale=None, "
    "bool unverified=False";

Call make_call(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
               const OptionalTensor& bias, const OptionalTensor& query_starts, const OptionalTensor& key_starts,
               const OptionalTensor& key_counts, OptionalInt max_queries, OptionalInt max_keys, OptionalInt before,
               OptionalInt after, bool bottom_right, double dropout_p, std::optional<double> scale, bool unverified) {
  return {.query = query,
          .key = key,
          .value = value,
          .mask = or_undefined(mask),
          .bias = or_undefined(bias),
          .query_starts = or_undefined(query_starts),
          .key_starts = or_undefined(key_starts),
          .key_counts = or_undefined(key_counts),
          .max_queries = max_queries,
          .max_keys = max_keys,
          .band = {band_reach("before", before), band_reach("after", after), bottom_right},
          .dropout_p = dropout_p,
          .scale = scale,
          .unverified = unverified};
}

// A fake kernel cannot know whether a graph will be captured, so the seed and the offset are always on the query's
// device. Putting a number there takes a launch, which a call without dropout is spared: it returns them empty.
Tensor returned_state(const Tensor& state, const Call& call) {
  const Backend& backend = backend_for(call.query.device());
  if (call.dropout_p == 0) return backend.empty({0}, {1}, at::kLong);
  if (state.device() == call.query.device()) return state;
  return backend.empty({}, {}, at::kLong).fill_(*state.const_data_ptr<int64_t>());
}

template <class MakeCall>
struct PrivateOps;

template <class... Parts>
struct PrivateOps<Call(Parts...)> {
  static FourTensors forward(Parts... arguments, bool wants_logsumexp) {
    const Call call = make_call(arguments...);
    const auto [out, logsumexp, random] = run_forward(call, wants_logsumexp);
    return {out, logsumexp, returned_state(random.seed, call), returned_state(random.offset, call)};
  }

  static FourTensors backward(const Tensor& grad_out, const OptionalTensor& grad_logsumexp, const Tensor& out,
                              const Tensor& logsumexp, const Tensor& seed, const Tensor& offset,
                              std::array<bool, 4> needed, Parts... arguments) {
    const Call call = make_call(arguments...);
    const Gradients gradients = empty_gradients(call, needed);
    run_backward(call, {out, logsumexp, {seed, offset}}, grad_out, or_undefined(grad_logsumexp), gradients);
    return {gradients.query, gradients.key, gradients.value, gradients.bias};
  }

  // How the call would run: the copies, and the plans.
  static std::tuple<std::vector<std::string>, std::string> describe(Parts... arguments, bool wants_logsumexp) {
    std::vector<std::string> copies;
    const std::string plans = describe_plans(make_call(arguments...), wants_logsumexp, copies);
    return {copies, plans};
  }
};

// The numbers that decided dropout for some rows of the scores. `like` only names the device.
Tensor dropout_uniforms(const Tensor& like, const Tensor& seed, const Tensor& offset, at::IntArrayRef shape,
                        int64_t first_query) {
  check_storage("the offset", offset);
  TORCH_CHECK(!offset.is_cpu() || offset.item<int64_t>() & kOffsetMark,
              "sdpa_memeff: cannot differentiate the dropout of a forward pass that ran on PyTorch's own kernel");
  TORCH_CHECK(seed.is_cpu() || seed.device() == like.device(), "sdpa_memeff: the seed is on another device");
  const Tensor uniforms = at::empty(shape, like.options().dtype(at::kFloat));
  fill_dropout_uniforms(uniforms, {seed, offset}, first_query);
  return uniforms;
}

// A bias of more dimensions than the attention op takes is left as it is.
Tensor align_bias(const Tensor& bias) {
  check_storage_if_plain("bias", bias);
  return bias.dim() <= 4 && has_kernels_for(bias) ? align(bias) : bias;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sdpa_memeff, library) {
  using Ops = PrivateOps<decltype(make_call)>;
  // The logsumexp is empty unless it is wanted, by the caller or by autograd.
  const std::string forward_schema =
      c10::str("attention(", kCallSchema,
               ", *, bool wants_logsumexp=True) -> (Tensor out, Tensor logsumexp, Tensor seed, Tensor offset)");
  const std::string backward_schema = c10::str(
      "attention_backward(Tensor grad_out, Tensor? grad_logsumexp, Tensor out, Tensor logsumexp, Tensor seed, "
      "Tensor offset, bool[4] needed, ",
      kCallSchema, ") -> (Tensor, Tensor, Tensor, Tensor)");
  const std::string describe_schema =
      c10::str("describe_attention(", kCallSchema, ", *, bool wants_logsumexp=True) -> (str[], str)");
  library.def(describe_schema.c_str(), TORCH_FN(Ops::describe));
  library.def(forward_schema.c_str(), {at::Tag::nondeterministic_seeded, at::Tag::pt2_compliant_tag});
  library.def(backward_schema.c_str(), {at::Tag::pt2_compliant_tag});
  library.def(
      "dropout_uniforms(Tensor like, Tensor seed, Tensor offset, SymInt[] shape, SymInt first_query) -> Tensor");
  library.def("launches() -> (int, int)", [] { return std::tuple(forward_launches.load(), backward_launches.load()); });
  library.def("align_bias(Tensor(a) bias) -> Tensor(a)", TORCH_FN(align_bias));
  for (const auto key : {c10::DispatchKey::FuncTorchBatchedDecomposition, c10::DispatchKey::Functionalize}) {
    library.impl("align_bias", torch::dispatch(key, TORCH_FN(align_bias)));
  }

  // CUDA is registered in every build, so that a build without its kernels can say how to get them.
  for (const c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl("attention", torch::dispatch(key, TORCH_FN(Ops::forward)));
    library.impl("attention_backward", torch::dispatch(key, TORCH_FN(Ops::backward)));
    library.impl("dropout_uniforms", torch::dispatch(key, TORCH_FN(dropout_uniforms)));
  }
}

}  // namespace sdpa_memeff::ops
