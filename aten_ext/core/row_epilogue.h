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
  float factor;  // Takes the row's weighted sum of V to its output.
  float logsumexp;
};

SDPA_HOST_DEVICE RowResult finish_row(const RowTotal& total, const Problem& problem, float empty_logsumexp) {
  if (total.is_empty()) return {0.f, empty_logsumexp};
  return {reciprocal(total.sum) * problem.dropout.keep_scale, total.max + logf(total.sum)};
}

// Past this magnitude an fp32 logsumexp has lost too much of log(sum) beside a row's largest score, as in a row whose
// bias is finfo.min throughout. With a bias, a backward pass finds such a row's total again.
inline constexpr float kLargeLogsumexp = 256.f;

// What a rounded logsumexp lacks, in log2 units. A gap that rounding cannot explain means that the logsumexp covers
// more keys than this call, as in ring attention, and must stay as it is.
SDPA_HOST_DEVICE float low_part(float logsumexp, const RowTotal& total) {
  const float gap = (total.max - logsumexp) * kLog2e + log2f(total.sum);
  return fabsf(gap) <= fabsf(logsumexp) * 0x1p-20f ? gap : 0.f;
}

// What a backward pass subtracts from a row's scores. Those of a row that sees no key are all -inf, and must stay so.
SDPA_HOST_DEVICE float subtrahend(float logsumexp) { return logsumexp == -INFINITY ? 0.f : logsumexp; }

}  // namespace sdpa_memeff
