// One attention call, as every back end receives it.
//
// The caller has checked the shapes and dealt with empty tensors: every size here is at least 1, batch * heads fits in
// 31 bits, and lengths are at most kMaxLength. A back end writes every element of every result that is present. Rows of
// a packed call that belong to no sequence get zeros, and a packed logsumexp gets empty_logsumexp there. Only these are
// left to the caller to zero: a packed call's grad_bias, grad_sinks, and dK and dV beside key_counts.
#pragma once

#include "core/dropout.h"
#include "core/pages.h"
#include "core/score_mod.h"
#include "core/views.h"
#include "core/visibility.h"

namespace sdpa_memeff {

struct Problem {
  DType dtype;    // Of Q, K, V, the output and their gradients.
  int batch;      // Samples, or packed sequences.
  int heads;      // A multiple of key_heads.
  int key_heads;  // Query head h reads head h / (heads / key_heads) of K and V.
  int queries;    // When packed, the longest sequence's.
  int keys;       // Likewise. When paged, as many as a row of the table has room for.
  int head_dim;   // Of Q and K.
  int value_dim;  // Of V and the output.
  ScoreMod score;

  RowView query;  // [batch, heads, queries, head_dim]
  RowView key;    // [batch, key_heads, keys, head_dim]
  RowView value;  // [batch, key_heads, keys, value_dim]
  Pages pages;    // Only in a forward pass, and with no ranges, mask or bias.

  // A key is visible when its sequence, the band, the ranges and the mask all allow it.
  Varlen varlen;
  Band band;
  KeyRanges ranges;  // Not with varlen.
  ScoreView mask;    // Bits, or bool at any strides and alignment.
  ScoreView bias;    // In `dtype` or fp32; any strides and alignment.
  HeadView sinks;    // The score of one more key, which every query sees, and whose value is zero.
  Dropout dropout;
  // A row's output and logsumexp must depend on nothing but its query, the keys that it sees, and their positions.
  bool batch_invariant = false;

  SDPA_HOST_DEVICE int group() const { return heads / key_heads; }
  // Whether a sequence may have more than `keys` keys, all of which count. A mask or a bias would end before them.
  SDPA_HOST_DEVICE bool has_open_end() const { return varlen.unverified && keys < varlen.key_rows && !mask && !bias; }
  SDPA_HOST_DEVICE int most_keys() const { return has_open_end() ? varlen.key_rows : keys; }
  SDPA_HOST_DEVICE Sequence sequence(int index) const {
    return find_sequence(varlen, band, queries, most_keys(), index);
  }
  // By the band and the ranges. A query past the last gets some range, too.
  SDPA_HOST_DEVICE Range keys_seen_by(const Sequence& sequence, int sample, int query) const {
    const Range seen = sequence.keys_seen_by(query);
    if (!ranges) return seen;
    const Range own = ranges.at(sample, smaller(query, queries - 1));
    return seen & Range{smaller(own.begin, keys), larger(own.end, 0)};  // So that no sum with them overflows.
  }
  // How many rows of scores read each row of a mask or a bias.
  int64_t readers_of(const ScoreView& view) const {
    return int64_t{view.batch_stride ? 1 : batch} * (view.head_stride ? 1 : heads) * (view.query_stride ? 1 : queries);
  }
};

struct ForwardParams {
  Problem problem;
  RowView out;                        // [batch, heads, queries, value_dim]. Zeros for a row that sees no key.
  StatView logsumexp;                 // Optional. Natural log, with the sink, before dropout; +inf in padding.
  float empty_logsumexp = -INFINITY;  // Of a row that sees no key or sink. PyTorch's own ops want 0.
};

struct BackwardParams {
  Problem problem;
  RowView out;
  RowView grad_out;
  StatView logsumexp;       // If the forward pass saved none, the caller runs it again.
  StatView grad_logsumexp;  // Optional. Ignored where the logsumexp is -inf, to which a merge may send NaN.

  // Each is optional.
  RowView grad_query;
  RowView grad_key;
  RowView grad_value;
  ScoreView grad_bias;  // In the bias's dtype, summed over each dimension whose stride here is 0.
  StatView grad_sinks;  // Each query's share, for the caller to sum.
};

}  // namespace sdpa_memeff
