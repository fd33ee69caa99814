#include "cuda/passes/overlong.h"
#include "cuda/passes/pass.cuh"

namespace sdpa_memeff::passes {
namespace {

struct OverlongArgs {
  Problem problem;
  StatView logsumexp;
  RowView out;
  RowView grad_query;
  RowView grad_key;
  RowView grad_value;
};

// The whole warp calls this.
SDPA_DEVICE void fill_with_nan(const RowView& to, DType dtype, int heads, int first_row, int rows, int channels) {
  if (!to) return;
  const int size = size_of(dtype);
  for (int64_t row = tile::lane_index(); row < int64_t{rows} * heads; row += 32) {
    const int64_t offset = row % heads * to.head_stride + (first_row + row / heads) * to.row_stride;
    auto* words = reinterpret_cast<uint32_t*>(static_cast<char*>(to.data) + offset * size);
    for (int word = 0; word < channels * size / 4; ++word) words[word] = ~0u;  // NaN in every dtype.
  }
}

// A warp takes a sequence, and usually has nothing to do.
__global__ void __launch_bounds__(kThreads) mark_overlong_kernel(const __grid_constant__ OverlongArgs args) {
  begin_pass();
  const Problem& problem = args.problem;
  const Varlen& varlen = problem.varlen;
  if (warp_in_grid() >= problem.batch) return;
  const int index = static_cast<int>(warp_in_grid());
  const Sequence whole = find_sequence(varlen, problem.band, varlen.query_rows, varlen.key_rows, index);
  if (whole.queries <= problem.queries && whole.keys <= problem.most_keys()) return;

  fill_with_nan(args.out, problem.dtype, problem.heads, whole.query_start, whole.queries, problem.value_dim);
  fill_with_nan(args.grad_query, problem.dtype, problem.heads, whole.query_start, whole.queries, problem.head_dim);
  fill_with_nan(args.grad_key, problem.dtype, problem.key_heads, whole.key_start, whole.keys, problem.head_dim);
  fill_with_nan(args.grad_value, problem.dtype, problem.key_heads, whole.key_start, whole.keys, problem.value_dim);
  for (int head = 0; args.logsumexp && head < problem.heads; ++head) {
    float* row = args.logsumexp.row(index * problem.heads + head);
    for (int query = tile::lane_index(); query < smaller(whole.queries, problem.queries); query += 32) row[query] = NAN;
  }
}

void mark(const OverlongArgs& args, const cuda::Context& context) {
  cuda::launch_early<mark_overlong_kernel>(for_warps(args.problem.batch), args, context);
}

}  // namespace

void mark_overlong_sequences(const ForwardParams& params, const cuda::Context& context) {
  mark({params.problem, params.logsumexp, params.out}, context);
}

void mark_overlong_sequences(const BackwardParams& params, const cuda::Context& context) {
  mark({params.problem, {}, {}, params.grad_query, params.grad_key, params.grad_value}, context);
}

}  // namespace sdpa_memeff::passes
