#include "ops/launch.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/zeros_like.h>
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

// Of the logsumexp, without its padding.
std::array<int64_t, 3> stats_shape(const Call& call, const Sizes& sizes) {
  if (call.has_packed_stats()) return {1, sizes.heads, call.query.size(2)};
  return {sizes.batch, sizes.heads, sizes.queries};
}

at::Tensor empty_logsumexp(const Backend& backend, const Call& call, const Sizes& sizes, bool wanted) {
  std::array shape = stats_shape(call, sizes);
  shape[2] = wanted ? round_up(shape[2], call.has_packed_stats() ? 1 : kLogsumexpPadding) : 0;
  return backend.empty(shape, c10::contiguous_strides(shape), at::kFloat);
}

void check_like(const char* name, const at::Tensor& tensor, at::IntArrayRef shape, const at::Tensor& query) {
  TORCH_CHECK(tensor.defined() && tensor.sizes() == shape && tensor.device() == query.device(),
              "sdpa_memeff: expected ", name, " to have shape ", shape, " and be on ", query.device());
  check_storage(name, tensor);
}

at::Tensor checked_stats(const char* name, const at::Tensor& stats, const Call& call, const Sizes& sizes) {
  std::array shape = stats_shape(call, sizes);
  if (stats.dim() == 3 && !call.has_packed_stats()) shape[2] = std::max(shape[2], stats.size(2));
  check_like(name, stats, shape, call.query);
  return in_dtype(stats, at::kFloat).contiguous();
}

// A query without keys still has its sink. The kernels want at least one key, so they get one that nobody sees.
bool has_only_sinks(const Call& call, const Sizes& sizes) {
  return call.sinks.defined() && !has_work(call, sizes) &&
         std::min({sizes.batch, sizes.heads, sizes.queries, call.query.size(2)}) > 0;
}

Call with_one_hidden_key(Call call) {
  for (at::Tensor* rows : {&call.key, &call.value})
    *rows = rows->new_zeros({rows->size(0), rows->size(1), 1, rows->size(3)});
  call.mask = call.query.new_zeros({1}, at::kBool);
  call.bias = call.key_counts = at::Tensor();
  if (call.packed()) call.key_starts = at::zeros_like(call.key_starts);
  call.max_keys = 1;
  return call;
}

// Takes each query's share.
void sum_grad_sinks(const at::Tensor& shares, const at::Tensor& grad_sinks) {
  const at::Tensor sums = grad_sinks.unsqueeze(-1);
  sums.copy_(at::sum_to(shares, sums.sizes()));
}

// The output too, because the gradients need the two to have been rounded together.
Attended recompute(const Backend& backend, const Call& call, const Sizes& sizes, const Problem& problem,
                   Staging& staging) {
  Attended again{.out = empty_rows(backend, call.query, Staging::width(call.value)),
                 .logsumexp = empty_logsumexp(backend, call, sizes, /*wanted=*/true)};
  backend.forward(
      {.problem = problem, .out = staging.output(again.out), .logsumexp = stat_view(again.logsumexp, call)});
  return again;
}

}  // namespace

Attended run_forward(const Backend& backend, const Call& call, const ForwardOptions& options) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Sizes sizes = check_call(call);
  if (has_only_sinks(call, sizes)) return run_forward(backend, with_one_hidden_key(call), options);
  Attended result{.out = empty_output(backend, call, options.out_strides),
                  .logsumexp = empty_logsumexp(backend, call, sizes, options.keep_logsumexp),
                  .random = backend.draw(call.dropout_p > 0)};
  if (!has_work(call, sizes)) {
    result.out.zero_();
    result.logsumexp.fill_(INFINITY).slice(2, 0, stats_shape(call, sizes)[2]).fill_(options.empty_logsumexp);
    return result;
  }

  Staging staging(backend, call.packed());
  const Problem problem = staging.problem(call, sizes, dropout_of(call.dropout_p, result.random, call.query.device()));
  forward_launches.fetch_add(1, std::memory_order_relaxed);
  backend.forward({.problem = with_shared_heads_merged(problem, options.keep_logsumexp),
                   .out = staging.output(result.out),
                   .logsumexp = options.keep_logsumexp ? stat_view(result.logsumexp, call) : StatView{},
                   .empty_logsumexp = options.empty_logsumexp});
  staging.copy_outputs_back();
  return result;
}

Gradients empty_gradients(const Backend& backend, const Call& call, std::array<bool, 4> needed) {
  const auto rows_like = [&](const at::Tensor& input, bool wanted) {
    return wanted && input.dim() == 4 ? empty_rows(backend, input, input.size(3)) : at::Tensor();
  };
  const bool has_bias = needed[3] && call.bias.defined();
  return {rows_like(call.query, needed[0]), rows_like(call.key, needed[1]), rows_like(call.value, needed[2]),
          has_bias ? empty_with_padded_rows(backend, call.bias, kBiasGradientPadding) : at::Tensor(),
          call.sinks.defined() ? call.sinks.new_empty(call.sinks.sizes()) : at::Tensor()};
}

void run_backward(const Backend& backend, const Call& call, const BackwardInputs& inputs, const Gradients& gradients) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Sizes sizes = check_call(call);
  const int64_t out_shape[] = {call.query.size(0), sizes.heads, call.query.size(2), call.value.size(3)};
  check_keys_are_disjoint(call);
  check_like("out", inputs.out, out_shape, call.query);
  check_like("grad_out", inputs.grad_out, out_shape, call.query);
  const Dropout dropout = dropout_of(call.dropout_p, {inputs.seed, inputs.offset}, call.query.device());
  const auto& [grad_query, grad_key, grad_value, grad_bias, grad_sinks] = gradients;
  if (!has_work(call, sizes)) {
    for (const at::Tensor& gradient : gradients) {
      if (gradient.defined()) gradient.zero_();
    }
    if (has_only_sinks(call, sizes))
      run_backward(backend, with_one_hidden_key(call), inputs, {{{}, {}, {}, {}, grad_sinks}});
    return;
  }

  const at::Tensor grad = in_dtype(inputs.grad_out, call.query.scalar_type());
  const at::Tensor grad_stats = inputs.grad_logsumexp.defined()
                                    ? checked_stats("grad_logsumexp", inputs.grad_logsumexp, call, sizes)
                                    : at::Tensor();
  Staging staging(backend, call.packed());
  const Problem problem = staging.problem(call, sizes, dropout);
  const Attended forward = inputs.logsumexp.defined() && inputs.logsumexp.numel() > 0
                               ? Attended{in_dtype(inputs.out, call.query.scalar_type()),
                                          checked_stats("logsumexp", inputs.logsumexp, call, sizes)}
                               : recompute(backend, call, sizes, problem, staging);
  if (call.packed() && grad_bias.defined()) grad_bias.zero_();
  const at::Tensor sink_shares = grad_sinks.defined() ? at::zeros_like(forward.logsumexp) : at::Tensor();
  const bool has_unused_keys = call.key_counts.defined();
  backward_launches.fetch_add(1, std::memory_order_relaxed);
  backend.backward({.problem = problem,
                    .out = staging.input(forward.out),
                    .grad_out = staging.input(grad),
                    .logsumexp = stat_view(forward.logsumexp, call),
                    .grad_logsumexp = stat_view(grad_stats, call),
                    .grad_query = staging.output(grad_query),
                    .grad_key = staging.output(grad_key, /*zeroed=*/has_unused_keys),
                    .grad_value = staging.output(grad_value, /*zeroed=*/has_unused_keys),
                    .grad_bias = score_view(grad_bias),
                    .grad_sinks = stat_view(sink_shares, call)},
                   call.deterministic);
  staging.copy_outputs_back();
  if (grad_sinks.defined()) sum_grad_sinks(sink_shares, grad_sinks);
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
