#include "ops/launch.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/strides.h>

#include <cmath>

#include "ops/masks.h"
#include "ops/packing.h"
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

at::Tensor empty_output(const Backend& backend, const Call& call) {
  const at::Tensor& query = call.query;
  if (call.out_strides.empty()) return empty_rows(backend, query, call.value.size(3));
  return backend.empty({query.size(0), query.size(1), query.size(2), call.value.size(3)}, call.out_strides,
                       query.scalar_type());
}

at::Tensor empty_logsumexp(const Backend& backend, const Sizes& sizes, bool wanted) {
  const int64_t shape[] = {sizes.batch, sizes.heads, wanted ? round_up(sizes.queries, kLogsumexpPadding) : 0};
  return backend.empty(shape, c10::contiguous_strides(shape), at::kFloat);
}

Dropout dropout_of(double probability, const RandomState& random) {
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
    dropout.device_seed = random.seed.const_data_ptr<int64_t>();
    dropout.device_offset = random.offset.const_data_ptr<int64_t>();
  }
  return dropout;
}

bool has_work(const Call& call, const Sizes& sizes) {
  return sizes.has_scores() && call.query.size(2) > 0 && call.key.size(2) > 0;
}

Problem problem_of(const Call& call, const Sizes& sizes, const Dropout& dropout, Staging& staging) {
  const auto narrow = [](int64_t size) { return static_cast<int>(size); };
  const int64_t head_dim = call.query.size(3), query_rows = call.query.size(2), key_rows = call.key.size(2);
  return {.dtype = kernel_dtype(call.query.scalar_type()),
          .batch = narrow(sizes.batch),
          .heads = narrow(sizes.heads),
          .key_heads = narrow(call.key.size(1)),
          .queries = narrow(std::min(sizes.queries, query_rows)),
          .keys = narrow(std::min(sizes.keys, key_rows)),
          .head_dim = narrow(Staging::width(call.query)),
          .value_dim = narrow(Staging::width(call.value)),
          .score = {static_cast<float>(call.scale.value_or(1 / std::sqrt(std::max<int64_t>(head_dim, 1))))},
          .query = staging.input(call.query),
          .key = staging.input(call.key),
          .value = staging.input(call.value),
          .varlen = !call.packed() ? Varlen{}
                                   : Varlen{.query_starts = staging.integers(call.query_starts),
                                            .key_starts = staging.integers(call.key_starts),
                                            .key_counts = staging.integers(call.key_counts),
                                            .query_rows = narrow(query_rows),
                                            .key_rows = narrow(key_rows),
                                            .unverified = call.has_unchecked_bounds()},
          .band = call.band,
          .mask = staging.mask(call.mask),
          .bias = score_view(call.bias),
          .dropout = dropout};
}

// K and V that were expanded over the heads are one head, which lets a kernel share its tiles among the query heads.
// The backward pass cannot merge them, and in fp32 the two passes must choose their kernels alike.
Problem with_shared_heads_merged(Problem problem, bool trains) {
  if (trains && problem.dtype == DType::f32) return problem;
  if (problem.key.head_stride == 0 && problem.value.head_stride == 0) problem.key_heads = 1;
  return problem;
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

Attended run_forward(const Call& call, bool keep_logsumexp) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Sizes sizes = check_call(call);
  const Backend& backend = backend_for(call.query.device());
  Attended result{.out = empty_output(backend, call),
                  .logsumexp = empty_logsumexp(backend, sizes, keep_logsumexp),
                  .random = backend.draw(call.dropout_p > 0)};
  if (!has_work(call, sizes)) {
    result.out.zero_();
    result.logsumexp.fill_(INFINITY).slice(2, 0, sizes.queries).fill_(call.empty_logsumexp);
    return result;
  }

  Staging staging(backend, call.packed());
  const Problem problem = problem_of(call, sizes, dropout_of(call.dropout_p, result.random), staging);
  forward_launches.fetch_add(1, std::memory_order_relaxed);
  backend.forward({.problem = with_shared_heads_merged(problem, keep_logsumexp),
                   .out = staging.output(result.out),
                   .logsumexp = keep_logsumexp ? stat_view(result.logsumexp) : StatView{},
                   .empty_logsumexp = call.empty_logsumexp});
  staging.copy_outputs_back();
  return result;
}

Gradients empty_gradients(const Call& call, std::array<bool, 4> needed) {
  const Backend& backend = backend_for(call.query.device());
  const auto rows_like = [&](const at::Tensor& input, bool wanted) {
    return wanted && input.dim() == 4 ? empty_rows(backend, input, input.size(3)) : at::Tensor();
  };
  const bool has_bias = needed[3] && call.bias.defined();
  return {.query = rows_like(call.query, needed[0]),
          .key = rows_like(call.key, needed[1]),
          .value = rows_like(call.value, needed[2]),
          .bias = has_bias ? empty_with_padded_rows(call.bias, kBiasGradientPadding) : at::Tensor()};
}

void run_backward(const Call& call, const Attended& saved, const at::Tensor& grad_out, const at::Tensor& grad_logsumexp,
                  const Gradients& gradients) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Sizes sizes = check_call(call);
  const Backend& backend = backend_for(call.query.device());
  const int64_t out_shape[] = {call.query.size(0), sizes.heads, call.query.size(2), call.value.size(3)};
  check_keys_are_disjoint(call);
  check_like("out", saved.out, out_shape, call.query);
  check_like("grad_out", grad_out, out_shape, call.query);
  const Dropout dropout = dropout_of(call.dropout_p, saved.random);
  TORCH_CHECK(!dropout.device_seed || saved.random.seed.device() == call.query.device(),
              "sdpa_memeff: expected the seed and the offset on the CPU or on ", call.query.device());
  if (!has_work(call, sizes)) {
    for (const at::Tensor& gradient : {gradients.query, gradients.key, gradients.value, gradients.bias}) {
      if (gradient.defined()) gradient.zero_();
    }
    return;
  }

  const at::Tensor grad = in_dtype_of(call.query, grad_out);
  const at::Tensor grad_stats =
      grad_logsumexp.defined() ? checked_stats("grad_logsumexp", grad_logsumexp, sizes, call.query) : at::Tensor();
  Staging staging(backend, call.packed());
  const Problem problem = problem_of(call, sizes, dropout, staging);
  const Attended forward =
      saved.logsumexp.defined() && saved.logsumexp.numel() > 0
          ? Attended{in_dtype_of(call.query, saved.out), checked_stats("logsumexp", saved.logsumexp, sizes, call.query)}
          : recompute(backend, call, sizes, problem, staging);
  if (call.packed() && gradients.bias.defined()) gradients.bias.zero_();
  backward_launches.fetch_add(1, std::memory_order_relaxed);
  backend.backward({.problem = problem,
                    .out = staging.input(forward.out),
                    .grad_out = staging.input(grad),
                    .logsumexp = stat_view(forward.logsumexp),
                    .grad_logsumexp = stat_view(grad_stats),
                    .grad_query = staging.output(gradients.query),
                    .grad_key = staging.output(gradients.key),
                    .grad_value = staging.output(gradients.value),
                    .grad_bias = score_view(gradients.bias)});
  staging.copy_outputs_back();
}

void fill_dropout_uniforms(const at::Tensor& uniforms, const RandomState& random, int64_t first_query) {
  TORCH_CHECK(uniforms.dim() == 4 && uniforms.scalar_type() == at::kFloat && uniforms.is_contiguous(),
              "sdpa_memeff: expected a contiguous float32 tensor of shape [batch, heads, queries, keys] to fill");
  check_storage("the tensor to fill", uniforms);
  const int64_t last_query = first_query + uniforms.size(2);
  TORCH_CHECK(first_query >= 0 && last_query <= kMaxLength && uniforms.size(3) <= kMaxLength,
              "sdpa_memeff: sequence lengths are limited to ", kMaxLength);
  if (uniforms.numel() == 0) return;
  // The draws do not depend on the probability.
  backend_for(uniforms.device())
      .fill_uniforms(uniforms.mutable_data_ptr<float>(), uniforms.size(0) * uniforms.size(1),
                     {static_cast<int>(first_query), static_cast<int>(last_query)}, static_cast<int>(uniforms.size(3)),
                     dropout_of(0.5, random));
}

std::string describe_plans(const Call& call, bool keep_logsumexp, std::vector<std::string>& copies) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Sizes sizes = check_call(call);
  if (!has_work(call, sizes)) return "{}";
  const Backend& backend = backend_for(call.query.device());
  Staging staging(backend, call.packed());
  for (const auto& [name, tensor] : {std::pair{"query", &call.query}, {"key", &call.key}, {"value", &call.value}}) {
    if (Staging::width(*tensor) != tensor->size(3)) {
      copies.push_back(c10::str(name, " is padded to head dim ", Staging::width(*tensor)));
    } else if (Staging::needs_copy(*tensor)) {
      copies.push_back(c10::str(name, " is copied to dense, aligned rows"));
    }
  }
  const Dropout dropout = Dropout::with_probability(call.dropout_p);
  return backend.describe(with_shared_heads_merged(problem_of(call, sizes, dropout, staging), keep_logsumexp),
                          keep_logsumexp, call.bias.defined() && call.bias.requires_grad());
}

}  // namespace sdpa_memeff::ops
