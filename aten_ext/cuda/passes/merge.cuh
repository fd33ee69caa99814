// The merging of one row, for the passes of merge.h and for a kernel that does its own.
#pragma once

#include "cuda/passes/merge.h"
#include "cuda/passes/pass.cuh"
#include "cuda/tile/softmax.cuh"

namespace sdpa_memeff::passes {

// Stores the sum over splits of weight(split) * parts[split, channel], for one 16-byte chunk of channels.
template <DType kType, class Weight>
SDPA_DEVICE void store_sum(tile::Element<kType>* to, const float* parts, int splits, int channels, Weight weight) {
  tile::Chunk<kType> sum{};
#pragma unroll 8
  for (int split = 0; split < splits; ++split) sum.add(parts + int64_t{split} * channels, weight(split));
  sum.store(to);
}

struct SplitRow {
  int batch;
  int head;
  int query;
  Range splits;  // Of its sample.
};

// By a whole warp. `logsumexp` may be null.
template <DType kType>
SDPA_DEVICE void merge_row(const PartialOutputs& partial, const Problem& problem, const SplitRow& row,
                           tile::Element<kType>* out, float* logsumexp, float empty_logsumexp) {
  constexpr int kPrefetchedFloats = 4096;
  const int lane = tile::lane_index(), splits = row.splits.end - row.splits.begin;
  const int64_t first = partial.first_part(problem, row.splits, row.head, row.query);

  // The parts are on their way while the totals are joined.
  const float* parts = partial.outputs + first * problem.value_dim;
#pragma unroll 1
  for (int at = 8 * lane; at < smaller(splits * problem.value_dim, kPrefetchedFloats); at += 8 * 32) {
    ptx::prefetch(parts + at);
  }

  const RowTotal* totals = partial.totals + first;
  RowTotal total{-INFINITY, 0.f};
#pragma unroll 1
  for (int split = lane; split < splits; split += 32) total.max = fmaxf(total.max, totals[split].max);
  total.max = across_warp(total.max, [](float a, float b) { return fmaxf(a, b); });
  const auto share = [&](int split) { return tile::share_of(totals[split], total); };
#pragma unroll 1
  for (int split = lane; split < splits; split += 32) total.sum = fmaf(totals[split].sum, share(split), total.sum);
  total.sum = across_warp(total.sum, [](float a, float b) { return a + b; });
  const RowResult result = finish_row(total, problem, row.batch, row.head);
  if (logsumexp && lane == 0) *logsumexp = result.logsumexp(empty_logsumexp);

  constexpr int kCount = tile::Chunk<kType>::kCount;
#pragma unroll 1
  for (int channel = lane * kCount; channel < problem.value_dim; channel += 32 * kCount) {
    store_sum<kType>(out + channel, parts + channel, splits, problem.value_dim,
                     [&](int split) { return share(split) * result.factor; });
  }
}

}  // namespace sdpa_memeff::passes
