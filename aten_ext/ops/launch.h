// The one launcher behind every op: checks a call, allocates its results in PyTorch's layouts, and runs a back end.
#pragma once

#include <atomic>

#include "ops/backend.h"
#include "ops/checks.h"

namespace sdpa_memeff::ops {

struct Attended {
  at::Tensor out;        // [batch, heads, queries, value_dim]
  at::Tensor logsumexp;  // [batch, heads, queries rounded up to 32], or packed. Of length 0 if it was not asked for.
  RandomState random;
};

struct ForwardOptions {
  bool keep_logsumexp;
  float empty_logsumexp = -INFINITY;  // Of a row that sees no key.
  at::IntArrayRef out_strides;        // If empty, the output is dense with the heads inside the queries.
};

// How often this process has called a back end, which lets a test prove that our kernels ran.
inline std::atomic<int64_t> forward_launches = 0;
inline std::atomic<int64_t> backward_launches = 0;

Attended run_forward(const Backend& backend, const Call& call, const ForwardOptions& options);

// In the layouts that PyTorch's metas promise.
Gradients empty_gradients(const Backend& backend, const Call& call, std::array<bool, 4> needed);

// Fills the gradients that are defined.
void run_backward(const Backend& backend, const Call& call, const BackwardInputs& inputs, const Gradients& gradients);

inline bool has_work(const Call& call, const Sizes& sizes) {
  return std::min({sizes.batch, sizes.heads, sizes.queries, sizes.keys, call.query.size(2), call.key.size(2)}) > 0;
}

// Checks the state that a forward pass on the device has returned.
Dropout dropout_of(double probability, const RandomState& random, c10::Device device);

}  // namespace sdpa_memeff::ops
