#include "ops/launch.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/strides.h>

#include "ops/masks.h"
#include "ops/staging.h"

namespace sdpa_memeff::ops {
namespace {

// Compiled graphs assert these two paddings, which are those of PyTorch's own kernel.
constexpr int64_t kLogsumexpPadding = 32;
constexpr int64_t kBiasGradientPadding = 16;

// Shaped like `like` but for the channels, with the heads inside the rows.
at::Tensor empty_rows(const Backend& backend, const at::Tensor& like, int64_t channels) {
  const at::DimVector strides = c10::contiguous_strides({like.size(0), like.size(2), like.size(1), channels});
  return backend.empty({like.size(0), like.size(1), like.size(2), channels}, {strides[0], strides[2], strides[1], 1},
                       like.scalar_type());
}

at::Tensor empty_output(const Backend& backend, const Call& call, at::IntArrayRef strides) {
  const at::Tensor& query = call.query;
  if (strides.empty()) return empty_rows(backend, query, call.value.size(3));
  return backend.empty({query.size(0), query.size(1), query.size(2), call.value.size(3)}, strides, query.scalar_type());
}

at::Tensor empty_logsumexp(const Backend& backend, const Sizes& sizes, bool wanted) {
  const int64_t shape[] = {sizes.batch, sizes.heads, wanted ? round_up(sizes.queries, kLogsumexpPadding) : 0};
  return backend.empty(shape, c10::contiguous_strides(shape), at::kFloat);
}

void check_like(const char* name, const at::Tensor& tensor, at::IntArrayRef shape, const at::Tensor& query) {
  TORCH_CHECK(tensor.defined() && tensor.sizes() == shape && tensor.device() == query.device(),
              "sdpa_memeff: expected ", name, " to have shape ", shape, " and be on ", query.device());
  check_storage(name, tensor);
}

at::Tensor checked_stats(const char* name, const at::Tensor& stats, const Sizes& sizes, const at::Tensor& query) {
  const int64_t length = stats.dim() == 3 ? std::max(stats.size(2), sizes.queries) : sizes.queries;
  check_like(name, stats, {sizes.batch, sizes.heads, length}, query);
  return (stats.scalar_type() == at::kFloat ? stats : stats.to(at::kFloat)).contiguous();
}

at::Tensor in_dtype_of(const at::Tensor& query, const at::Tensor& tensor) {
  return tensor.scalar_type() == query.scalar_type() ? tensor : tensor.to(query.scalar_type());
}

// The output too, because the gradients need the two to have been rounded together.
Attended recompute(const Backend& backend, const Call& call, const Sizes& sizes, const Problem& problem,
                   Staging& staging) {
  Attended again{.out = empty_rows(backend, call.query, Staging::width(call.value)),
                 .logsumexp = empty_logsumexp(backend, sizes, /*wanted=*/true)};
  backend.forward({.problem = problem, .out = staging.output(again.out), .logsumexp = stat_view(again.logsumexp)});
  return again;
}

}  // namespace

Attended run_forward(const Call& call, const ForwardOptions& options) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Sizes sizes = check_call(call);
  const Backend& backend = backend_for(call.query.device());
  Attended result{.out = empty_output(backend, call, options.out_strides),
                  .logsumexp = empty_logsumexp(backend, sizes, options.keep_logsumexp),
                  .random = backend.draw(call.dropout_p > 0)};
  if (!has_work(call, sizes)) {
    result.out.zero_();
    result.logsumexp.fill_(INFINITY).slice(2, 0, sizes.queries).fill_(options.empty_logsumexp);
    return result;
  }

  Staging staging(backend, call.packed());
  const Problem problem = staging.problem(call, sizes, dropout_of(call.dropout_p, result.random, call.query.device()));
  forward_launches.fetch_add(1, std::memory_order_relaxed);
  backend.forward({.problem = with_shared_heads_merged(problem, options.keep_logsumexp),
                   .out = staging.output(result.out),
                   .logsumexp = options.keep_logsumexp ? stat_view(result.logsumexp) : StatView{},
                   .empty_logsumexp = options.empty_logsumexp});
  staging.copy_outputs_back();
  return result;
}

FourTensors empty_gradients(const Call& call, std::array<bool, 4> needed) {
  const Backend& backend = backend_for(call.query.device());
  const auto rows_like = [&](const at::Tensor& input, bool wanted) {
    return wanted && input.dim() == 4 ? empty_rows(backend, input, input.size(3)) : at::Tensor();
  };
  const bool has_bias = needed[3] && call.bias.defined();
  return {rows_like(call.query, needed[0]), rows_like(call.key, needed[1]), rows_like(call.value, needed[2]),
          has_bias ? empty_with_padded_rows(call.bias, kBiasGradientPadding) : at::Tensor()};
}

void run_backward(const Call& call, const BackwardInputs& inputs, const FourTensors& gradients) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Sizes sizes = check_call(call);
  const Backend& backend = backend_for(call.query.device());
  const int64_t out_shape[] = {call.query.size(0), sizes.heads, call.query.size(2), call.value.size(3)};
  check_keys_are_disjoint(call);
  check_like("out", inputs.out, out_shape, call.query);
  check_like("grad_out", inputs.grad_out, out_shape, call.query);
  const Dropout dropout = dropout_of(call.dropout_p, {inputs.seed, inputs.offset}, call.query.device());
  if (!has_work(call, sizes)) {
    for (const at::Tensor& gradient : gradients) {
      if (gradient.defined()) gradient.zero_();
    }
    return;
  }

  const at::Tensor grad = in_dtype_of(call.query, inputs.grad_out);
  const at::Tensor grad_stats = inputs.grad_logsumexp.defined()
                                    ? checked_stats("grad_logsumexp", inputs.grad_logsumexp, sizes, call.query)
                                    : at::Tensor();
  Staging staging(backend, call.packed());
  const Problem problem = staging.problem(call, sizes, dropout);
  const Attended forward = inputs.logsumexp.defined() && inputs.logsumexp.numel() > 0
                               ? Attended{in_dtype_of(call.query, inputs.out),
                                          checked_stats("logsumexp", inputs.logsumexp, sizes, call.query)}
                               : recompute(backend, call, sizes, problem, staging);
  const auto& [grad_query, grad_key, grad_value, grad_bias] = gradients;
  if (call.packed() && grad_bias.defined()) grad_bias.zero_();
  backward_launches.fetch_add(1, std::memory_order_relaxed);
  backend.backward({.problem = problem,
                    .out = staging.input(forward.out),
                    .grad_out = staging.input(grad),
                    .logsumexp = stat_view(forward.logsumexp),
                    .grad_logsumexp = stat_view(grad_stats),
                    .grad_query = staging.output(grad_query),
                    .grad_key = staging.output(grad_key),
                    .grad_value = staging.output(grad_value),
                    .grad_bias = score_view(grad_bias)});
  staging.copy_outputs_back();
}

Dropout dropout_of(double probability, const RandomState& random, c10::Device device) {
  Dropout dropout = Dropout::with_probability(probability);
  if (probability == 0) return dropout;
  const auto is_state = [](const at::Tensor& t) {
    return t.defined() && t.scalar_type() == at::kLong && t.numel() == 1;
  };
  TORCH_CHECK(is_state(random.seed) && is_state(random.offset) && random.seed.device() == random.offset.device(),
              "sdpa_memeff: with dropout, expected the seed and the offset that the forward pass returned");
  check_storage("the seed", random.seed);
  check_storage("the offset", random.offset);
  if (random.seed.is_cpu()) {
    dropout.seed = *random.seed.const_data_ptr<int64_t>();
    dropout.offset = *random.offset.const_data_ptr<int64_t>();
  } else {
    TORCH_CHECK(random.seed.device() == device, "sdpa_memeff: expected the seed and the offset on the CPU or on ",
                device);
    dropout.device_seed = random.seed.const_data_ptr<int64_t>();
    dropout.device_offset = random.offset.const_data_ptr<int64_t>();
  }
  return dropout;
}

}  // namespace sdpa_memeff::ops
