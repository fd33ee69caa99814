#include "cuda/passes/merge.cuh"

namespace sdpa_memeff::passes {
namespace {

struct MergeOutputsArgs {
  PartialOutputs partial;
  ForwardParams params;
};

// A warp takes a row.
template <DType kType>
__global__ void __launch_bounds__(kThreads) merge_outputs_kernel(const __grid_constant__ MergeOutputsArgs args) {
  ptx::let_next_kernel_start();
  const Problem& problem = args.params.problem;
  const int lane = tile::lane_index();
  Digits digits = digits_of(warp_in_grid());
  const int query = digits.take(problem.queries), head = digits.take(problem.heads),
            batch = static_cast<int>(digits.rest);
  ptx::wait_for_previous_kernel();
  if (batch >= problem.batch) return;
  const Range splits = args.partial.splits_of(batch);
  const Sequence sequence = problem.sequence(batch);

  const StatView& logsumexp = args.params.logsumexp;
  float* logsumexps = logsumexp ? logsumexp.row(batch, head, sequence.query_start) : nullptr;
  if (logsumexps && query == 0 && !problem.varlen) {
#pragma unroll 1
    for (int at = sequence.queries + lane; at < logsumexp.length; at += 32) logsumexps[at] = INFINITY;
  }
  if (query >= sequence.queries) return;

  merge_row<kType>(args.partial, problem, {batch, head, query, splits},
                   args.params.out.row<tile::Element<kType>>(batch, head, sequence.query_start + query),
                   logsumexps ? logsumexps + query : nullptr, args.params.empty_logsumexp);
}

struct MergeGradsArgs {
  PartialGrads partial;
  BackwardParams params;
};

// A thread takes a chunk of a row of dK and dV laid side by side.
template <DType kType>
__global__ void __launch_bounds__(kThreads) merge_grads_kernel(const __grid_constant__ MergeGradsArgs args) {
  begin_pass();
  constexpr int kCount = tile::Chunk<kType>::kCount;
  const Problem& problem = args.params.problem;
  Digits digits = digits_of(thread_in_grid());
  int channel = kCount * digits.take((problem.head_dim + problem.value_dim) / kCount);
  const int64_t row = digits.rest;
  const int key = digits.take(problem.keys), head = digits.take(problem.key_heads),
            batch = static_cast<int>(digits.rest);
  if (batch >= problem.batch) return;
  const Sequence sequence = problem.sequence(batch);

  const bool of_values = channel >= problem.head_dim;
  const float* parts = of_values ? args.partial.value : args.partial.key;
  if (!parts || key >= sequence.keys) return;
  if (of_values) channel -= problem.head_dim;
  const int channels = of_values ? problem.value_dim : problem.head_dim, splits = args.partial.splits;
  const RowView& to = of_values ? args.params.grad_value : args.params.grad_key;
  store_sum<kType>(to.row<tile::Element<kType>>(batch, head, sequence.key_start + key) + channel,
                   parts + row * splits * channels + channel, splits, channels, [](int) { return 1.f; });
}

int64_t query_rows(const Problem& problem) { return int64_t{problem.batch} * problem.heads * problem.queries; }
int64_t key_rows(const Problem& problem) { return int64_t{problem.batch} * problem.key_heads * problem.keys; }

}  // namespace

PartialOutputs allocate_partial_outputs(const Problem& problem, int splits, const plan::Listing& listing,
                                        const WorkList& list, const cuda::Context& context) {
  const int64_t parts =
      query_rows(problem) / problem.batch * (listing.splits_keys() ? listing.capacity : problem.batch * splits);
  float* memory = context.scratch<float>(parts * (problem.value_dim + 2));
  return {splits, list.splits, memory, reinterpret_cast<RowTotal*>(memory + parts * problem.value_dim)};
}

void merge_outputs(const PartialOutputs& partial, const ForwardParams& params, const cuda::Context& context) {
  with_dtype(params.problem.dtype, [&]<DType kType>() {
    cuda::launch_early<merge_outputs_kernel<kType>>(for_warps(query_rows(params.problem)),
                                                    MergeOutputsArgs{partial, params}, context);
  });
}

PartialGrads allocate_partial_grads(const BackwardParams& params, int splits, const cuda::Context& context) {
  const int64_t parts = key_rows(params.problem) * splits;
  const int64_t for_keys = params.grad_key ? parts * params.problem.head_dim : 0;
  const int64_t for_values = params.grad_value ? parts * params.problem.value_dim : 0;
  float* memory = context.scratch<float>(for_keys + for_values);
  return {splits, for_keys ? memory : nullptr, for_values ? memory + for_keys : nullptr};
}

void merge_grads(const PartialGrads& partial, const BackwardParams& params, const cuda::Context& context) {
  if (!partial.key && !partial.value) return;
  const Problem& problem = params.problem;
  with_dtype(problem.dtype, [&]<DType kType>() {
    const int chunks = (problem.head_dim + problem.value_dim) / tile::Chunk<kType>::kCount;
    cuda::launch_early<merge_grads_kernel<kType>>(for_threads(key_rows(problem) * chunks),
                                                  MergeGradsArgs{partial, params}, context);
  });
}

}  // namespace sdpa_memeff::passes
