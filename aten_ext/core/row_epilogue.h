// The end of a row's softmax, for every kernel on every device.
#pragma once

#include "core/params.h"

namespace sdpa_memeff {

// The two stay apart as long as possible: beside a huge maximum, log(sum) rounds away.
struct RowTotal {
  float max;  // The row's largest score; -inf when it saw no key.
  float sum;  // Of exp(score - max); 0 when the row saw no key.

  SDPA_HOST_DEVICE bool is_empty() const { return sum == 0.f; }
};

struct RowResult {
  float factor;    // Takes the row's weighted sum of V to its output.
  RowTotal total;  // With the sink.

  SDPA_HOST_DEVICE float logsumexp(float if_empty) const {
    return total.is_empty() ? if_empty : total.max + logf(total.sum);
  }
};

// Adds the sink, if there is one, to the total of all a row's keys. Returns what that does to their weights.
SDPA_HOST_DEVICE float add_sink(RowTotal& total, const Problem& problem, int batch, int head) {
  const float sink = problem.sinks ? problem.sinks.at(batch, head) : -INFINITY;
  if (sink == -INFINITY) return 1.f;
  const float lesser = expf(-fabsf(total.max - sink));
  if (total.max >= sink) {
    total.sum += lesser;
    return 1.f;
  }
  total = {sink, multiply_add(total.sum, lesser, 1.f)};
  return lesser;
}

SDPA_HOST_DEVICE RowResult finish_row(RowTotal total, const Problem& problem, int batch, int head) {
  const float shrunk = add_sink(total, problem, batch, head);
  return {total.is_empty() ? 0.f : reciprocal(total.sum) * shrunk * problem.dropout.keep_scale, total};
}

// A row's share of its sink's gradient. `delta` is dO . O, less the gradient of the logsumexp, and `lse_low`
// a low_part(). The cap keeps the sink's weight finite when huge scores make the logsumexp coarse.
SDPA_HOST_DEVICE float grad_sink(float sink, float logsumexp, float delta, float lse_low = 0.f) {
  const float log_weight = sink - logsumexp - lse_low * (1 / kLog2e);
  return sink == -INFINITY ? 0.f : -expf(log_weight > 0.f ? 0.f : log_weight) * delta;
}

// Past this magnitude an fp32 logsumexp has lost too much of log(sum) beside a row's largest score, as in a row whose
// bias is finfo.min throughout. With a bias, a backward pass finds such a row's total again.
inline constexpr float kLargeLogsumexp = 256.f;

// An infinite one is padding, or belongs to a row that sees no key.
SDPA_HOST_DEVICE bool is_large(float logsumexp, float threshold = kLargeLogsumexp) {
  return fabsf(logsumexp) > threshold && fabsf(logsumexp) < INFINITY;
}

// What a rounded logsumexp lacks, in log2 units. A gap that rounding cannot explain means that the logsumexp covers
// more keys than this call, as in ring attention, and must stay as it is.
SDPA_HOST_DEVICE float low_part(float logsumexp, RowTotal total, const Problem& problem, int batch, int head) {
  add_sink(total, problem, batch, head);
  const float gap = (total.max - logsumexp) * kLog2e + log2f(total.sum);
  return fabsf(gap) <= fabsf(logsumexp) * 0x1p-20f ? gap : 0.f;
}

// What a backward pass subtracts from a row's scores. Those of a row that sees no key are all -inf, and must stay so.
SDPA_HOST_DEVICE float subtrahend(float logsumexp) { return logsumexp == -INFINITY ? 0.f : logsumexp; }

}  // namespace sdpa_memeff
