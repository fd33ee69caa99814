// How the results of a forward kernel leave its block.
#pragma once

#include "cuda/portable/query_block.cuh"
#include "cuda/tile/softmax.cuh"

namespace sdpa_memeff::portable {

template <class C>
SDPA_DEVICE float& stat_of(const StatView& view, const QueryBlock<C>& block, int row) {
  return view.row(block.batch, block.head(row), block.sequence.query_start)[block.query(row)];
}

// In passes::PartialOutputs.
template <class C>
SDPA_DEVICE int64_t part_index(const ForwardArgs& args, int split, const QueryBlock<C>& block, int row) {
  return args.partial.part(args.scoring.problem, block.batch, block.head(row), block.query(row), split);
}

template <class C>
SDPA_DEVICE void pad_logsumexp(const ForwardArgs& args, const QueryBlock<C>& block) {
  if (args.scoring.problem.varlen) return;  // See finish_packed().
#pragma unroll 1
  for (int head = 0; head < block.gqa.heads; ++head) {
    float* row = args.logsumexp.row(block.batch, block.first_head + head, 0);
#pragma unroll 1
    for (int i = block.sequence.queries + threadIdx.x; i < args.logsumexp.length; i += blockDim.x) row[i] = INFINITY;
  }
}

template <class C>
SDPA_DEVICE void store_partial(const ForwardArgs& args, int split, const QueryBlock<C>& block,
                               const tile::Accumulator<C::kSlice>& out, const RowTotal (&totals)[2], int strip) {
  const Problem& problem = args.scoring.problem;
  const int first_channel = block.first_channel();
  float* rows[2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = block.own_row(half, strip);
    if (!block.has(row)) continue;
    const int64_t index = part_index(args, split, block, row);
    rows[half] = args.partial.outputs + index * problem.value_dim + first_channel;
    if (first_channel == 0 && tile::lane_column() == 0) {
      args.partial.totals[index] = totals[half];
    }
  }
  tile::store_rows<DType::f32>(out, rows, problem.value_dim - first_channel);
}

template <class C>
SDPA_DEVICE void store_output(const ForwardArgs& args, const QueryBlock<C>& block, tile::Accumulator<C::kSlice>& out,
                              const RowTotal (&totals)[2], int strip) {
  const Problem& problem = args.scoring.problem;
  const auto finish = [&](int half) {
    const int row = block.own_row(half, strip);
    return finish_row(totals[half], problem, block.batch, block.head(block.has(row) ? row : 0));
  };
  const RowResult results[2] = {finish(0), finish(1)};
  out.scale_rows({results[0].factor, results[1].factor});
  block.store(out, args.out, problem.value_dim, strip);
  if (!args.logsumexp || block.first_channel() != 0 || tile::lane_column() != 0) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = block.own_row(half, strip);
    if (block.has(row)) stat_of(args.logsumexp, block, row) = results[half].logsumexp(args.empty_logsumexp);
  }
}

}  // namespace sdpa_memeff::portable
