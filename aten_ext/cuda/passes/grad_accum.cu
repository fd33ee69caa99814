#include "cuda/passes/grad_accum.h"
#include "cuda/passes/sequences.cuh"
#include "cuda/tile/store.cuh"

namespace sdpa_memeff::passes {
namespace {

constexpr int kColumns = 64;  // Of one strip, for each warp.

struct AccumArgs {
  GradAccum sum;
  BackwardParams params;
};

struct StripPart {
  int64_t matrix;
  int first_row;
  int first_column;
};

SDPA_HOST_DEVICE int parts_per_strip(const GradAccum& sum) { return ceil_div(sum.groups * 8, kColumns); }

SDPA_DEVICE StripPart my_part(const GradAccum& sum) {
  Digits digits = digits_of(block_from_the_end() * kWarps + threadIdx.x / 32);
  const int first_column = digits.take(parts_per_strip(sum)) * kColumns, first_row = digits.take(sum.strips) * 16;
  return {static_cast<int64_t>(digits.rest), first_row, first_column};
}

SDPA_DEVICE tile::Accumulator<kColumns> load(const GradAccum& sum, const float* strip, const StripPart& part) {
  tile::Accumulator<kColumns> values;
  const float* first = strip + part.first_column / 8 * GradAccum::kGroupFloats;
  if (sum.by_element) {
#pragma unroll
    for (int i = 0; i < values.kCount; ++i) {
      values[i] = part.first_column / 8 + i / 4 < sum.groups ? __ldg(first + 32 * i + tile::lane_index()) : 0.f;
    }
    return values;
  }
  first += 4 * tile::lane_index();
#pragma unroll
  for (int group = 0; group < kColumns / 8; ++group) {
    using Chunk = tile::Chunk<DType::f32>;
    const Chunk chunk =
        part.first_column / 8 + group < sum.groups ? Chunk::load(first + group * GradAccum::kGroupFloats) : Chunk{};
#pragma unroll
    for (int i = 0; i < 4; ++i) values[4 * group + i] = chunk.values[i];
  }
  return values;
}

template <DType kType>
__global__ void __launch_bounds__(kThreads) grad_query_kernel(const __grid_constant__ AccumArgs args) {
  begin_pass();
  const Problem& problem = args.params.problem;
  StripPart part = my_part(args.sum);
  if (part.matrix >= args.sum.matrices) return;
  Digits digits = digits_of(part.matrix);
  const int head = digits.take(problem.heads);
  int batch = static_cast<int>(digits.rest);
  if (problem.varlen) {
    const TileOwner owner = TileOwner::of(part.first_row / 16, 16, problem);
    batch = owner.batch;
    part.first_row = 16 * owner.tile;
  }
  const Sequence sequence = problem.sequence(batch);
  if (part.first_row < 0 || part.first_row >= sequence.queries) return;

  const float* strip = grad_query_strip(args.sum, problem, sequence, batch, head, part.first_row / 16);
  tile::Accumulator<kColumns> grads = load(args.sum, strip, part);
  grads.scale(problem.score.scale);
  const auto row = [&](int query) {
    auto* start = args.params.grad_query.row<tile::Element<kType>>(batch, head, sequence.query_start + query);
    return query < sequence.queries ? start + part.first_column : nullptr;
  };
  const int query = part.first_row + tile::lane_row();
  tile::store_rows<kType>(grads, {row(query), row(query + 8)}, problem.head_dim - part.first_column);
}

template <DType kType>
__global__ void __launch_bounds__(kThreads) grad_bias_kernel(const __grid_constant__ AccumArgs args) {
  begin_pass();
  const Problem& problem = args.params.problem;
  const ScoreView& to = args.params.grad_bias;
  const BiasMatrices matrices(args.params);
  const StripPart part = my_part(args.sum);
  if (part.matrix >= matrices.count()) return;

  const tile::Accumulator<kColumns> grads = load(args.sum, args.sum.at(part.matrix, part.first_row / 16, 0), part);
  const int matrix = static_cast<int>(part.matrix);
  const int key = part.first_row + tile::lane_row(), query = part.first_column + tile::lane_column();
  auto* corner = static_cast<tile::Element<kType>*>(to.data) +
                 to.offset(matrix / matrices.heads, matrix % matrices.heads, query, key);
#pragma unroll
  for (int i = 0; i < grads.kCount; ++i) {
    const int down = 8 * tile::half_of(i), across = tile::column_of(i);
    if (key + down < problem.keys && query + across < problem.queries) {
      tile::store_element<kType>(corner + to.offset(0, 0, across, down), grads[i]);
    }
  }
}

cuda::Launch for_parts(const GradAccum& sum) { return for_warps(sum.matrices * sum.strips * parts_per_strip(sum)); }

}  // namespace

void store_grad_query(const GradAccum& sum, const BackwardParams& params, const cuda::Context& context) {
  const Problem& problem = params.problem;
  with_dtype(problem.dtype, [&]<DType kType>() {
    cuda::launch_early<grad_query_kernel<kType>>(for_parts(sum), AccumArgs{sum, params}, context);
  });
}

void store_grad_bias(const GradAccum& sum, const BackwardParams& params, const cuda::Context& context) {
  with_dtype(params.grad_bias.dtype, [&]<DType kType>() {
    cuda::launch_early<grad_bias_kernel<kType>>(for_parts(sum), AccumArgs{sum, params}, context);
  });
}

}  // namespace sdpa_memeff::passes
