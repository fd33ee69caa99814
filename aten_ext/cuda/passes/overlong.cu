#include "cuda/passes/overlong.h"
#include "cuda/passes/pass.cuh"

namespace sdpa_memeff::passes {
namespace {

// A warp takes a sequence, and usually has nothing to do.
__global__ void __launch_bounds__(kThreads) mark_overlong_kernel(const __grid_constant__ ForwardParams params) {
  begin_pass();
  const Problem& problem = params.problem;
  const Varlen& varlen = problem.varlen;
  if (warp_in_grid() >= problem.batch) return;
  const int index = static_cast<int>(warp_in_grid());
  const Sequence whole = find_sequence(varlen, problem.band, varlen.query_rows, varlen.key_rows, index);
  if (whole.queries <= problem.queries && whole.keys <= problem.most_keys()) return;

  const int size = size_of(problem.dtype);
  for (int64_t row = tile::lane_index(); row < int64_t{whole.queries} * problem.heads; row += 32) {
    const int64_t offset = row % problem.heads * params.out.head_stride +
                           (whole.query_start + row / problem.heads) * params.out.row_stride;
    auto* words = reinterpret_cast<uint32_t*>(static_cast<char*>(params.out.data) + offset * size);
    for (int word = 0; word < problem.value_dim * size / 4; ++word) words[word] = ~0u;  // NaN in every dtype.
  }
}

}  // namespace

void mark_overlong_sequences(const ForwardParams& params, const cuda::Context& context) {
  cuda::launch_early<mark_overlong_kernel>(for_warps(params.problem.batch), params, context);
}

}  // namespace sdpa_memeff::passes
