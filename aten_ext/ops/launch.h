// The one launcher behind every op: checks a call, allocates its results in PyTorch's layouts, and runs a back end.
#pragma once

#include <array>
#include <atomic>
#include <string>
#include <vector>

#include "ops/backend.h"
#include "ops/call.h"

namespace sdpa_memeff::ops {

struct Attended {
  at::Tensor out;        // [batch, heads, queries, value_dim]
  at::Tensor logsumexp;  // [batch, heads, queries rounded up to 32], or of length 0 if it was not asked for.
  RandomState random;
};

struct Gradients {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor bias;
};

// How often this process has called a back end, which lets a test prove that our kernels ran.
inline std::atomic<int64_t> forward_launches = 0;
inline std::atomic<int64_t> backward_launches = 0;

Attended run_forward(const Call& call, bool keep_logsumexp);

// Gradients of Q, K, V and the bias, in the layouts that PyTorch's metas promise. Those not needed are undefined.
Gradients empty_gradients(const Call& call, std::array<bool, 4> needed);

// Fills the gradients that are defined. `grad_logsumexp` may be undefined.
void run_backward(const Call& call, const Attended& saved, const at::Tensor& grad_out, const at::Tensor& grad_logsumexp,
                  const Gradients& gradients);

// Fills a contiguous fp32 [batch, heads, queries, keys] tensor, whose first row stands for `first_query`.
void fill_dropout_uniforms(const at::Tensor& uniforms, const RandomState& random, int64_t first_query);

// See plan::describe. Adds a phrase to `copies` for each input that run_forward() would copy first.
std::string describe_plans(const Call& call, bool keep_logsumexp, std::vector<std::string>& copies);

}  // namespace sdpa_memeff::ops
