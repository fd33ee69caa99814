#include "cuda/passes/finish_packed.h"
#include "cuda/passes/rows.h"
#include "cuda/passes/sequences.cuh"

namespace sdpa_memeff::passes {
namespace {

constexpr uint32_t kNaN = ~0u;  // In every dtype.

struct FinishArgs {
  Problem problem;
  StatView logsumexp;
  float empty_logsumexp;
  RowTensor by_query;  // The output or dQ.
  RowTensor by_key[2];
  bool needs_own_keys;  // Sequences may not share any.
};

// The threads that share a job: a warp, or the whole grid.
struct Team {
  int64_t rank;
  int64_t size;

  SDPA_DEVICE static Team grid() { return {thread_in_grid(), int64_t{gridDim.x} * kThreads}; }

  SDPA_DEVICE void fill(const RowTensor& to, DType dtype, Range rows, uint32_t word) const {
    if (!to.view || rows.is_empty()) return;
    const int bytes = size_of(dtype), chunks = to.channels * bytes / sizeof(uint4);
#pragma unroll 1
    for (int64_t index = rank; index < int64_t{rows.end - rows.begin} * to.heads * chunks; index += size) {
      Digits digits = digits_of(index);
      const int chunk = digits.take(chunks), head = digits.take(to.heads);
      const int64_t offset = head * to.view.head_stride + (rows.begin + digits.rest) * to.view.row_stride;
      reinterpret_cast<uint4*>(static_cast<char*>(to.view.data) + offset * bytes)[chunk] =
          make_uint4(word, word, word, word);
    }
  }

  SDPA_DEVICE void fill(float* to, Range places, float value) const {
#pragma unroll 4
    for (int64_t place = places.begin + rank; place < places.end; place += size) to[place] = value;
  }

  SDPA_DEVICE void fill(const FinishArgs& args, Range queries, Range keys, uint32_t word) const {
    fill(args.by_query, args.problem.dtype, queries, word);
#pragma unroll 1
    for (const RowTensor& tensor : args.by_key) fill(tensor, args.problem.dtype, keys, word);
  }
};

// Before the first sequence and after the last.
SDPA_DEVICE void clear_spare_rows(const FinishArgs& args) {
  const Varlen& varlen = args.problem.varlen;
  const Team grid = Team::grid();
  const auto used = [&](const int32_t* starts, int rows) {
    return Range{clamp(starts[0], 0, rows), clamp(starts[args.problem.batch], 0, rows)};
  };
  const Range queries = used(varlen.query_starts, varlen.query_rows);
  const Range keys = varlen.key_counts ? Range{0, varlen.key_rows} : used(varlen.key_starts, varlen.key_rows);
  grid.fill(args, {0, queries.begin}, {0, keys.begin}, 0);
  grid.fill(args, {queries.end, varlen.query_rows}, {keys.end, varlen.key_rows}, 0);

  const StatView& logsumexp = args.logsumexp;
  if (!logsumexp.is_packed() || queries.end - queries.begin == logsumexp.length) return;
#pragma unroll 1
  for (int head = 0; head < args.problem.heads; ++head) {
    float* row = logsumexp.row(0, head, 0);
    grid.fill(row, {0, queries.begin}, args.empty_logsumexp);
    grid.fill(row, {queries.end, varlen.query_rows}, args.empty_logsumexp);
    grid.fill(row, {varlen.query_rows, logsumexp.length}, INFINITY);
  }
}

// Not every overlap shows here, but any that a work list has no room for. The whole warp must ask.
SDPA_DEVICE bool has_more_keys_than_rows(const Problem& problem) {
  int keys = 0;
  for (int first = 0; first < problem.batch && keys <= problem.varlen.key_rows; first += 32) {
    const int batch = first + tile::lane_index(), own = batch < problem.batch ? problem.sequence(batch).keys : 0;
    keys += across_warp(own, [](int a, int b) { return smaller(a + b, kMaxLength + 1); });
  }
  return keys > problem.varlen.key_rows;
}

// Whether the offsets make no sense as a whole. Each block finds out for itself.
SDPA_DEVICE bool is_broken(const FinishArgs& args) {
  bool broken = args.needs_own_keys && has_more_keys_than_rows(args.problem);
  for (int batch = threadIdx.x; batch < args.problem.batch; batch += kThreads) {
    broken |= ends_before_its_start(args.problem.varlen, batch);
  }
  return __syncthreads_or(broken);
}

SDPA_DEVICE void spoil_everything(const FinishArgs& args) {
  const Problem& problem = args.problem;
  const Team grid = Team::grid();
  grid.fill(args, {0, problem.varlen.query_rows}, {0, problem.varlen.key_rows}, kNaN);
  const int64_t rows = args.logsumexp ? int64_t{problem.heads} * (args.logsumexp.is_packed() ? 1 : problem.batch) : 0;
#pragma unroll 1
  for (int64_t place = grid.rank; place < rows * args.logsumexp.length; place += grid.size)
    args.logsumexp.data[place] = NAN;
}

// A warp takes some heads of a sequence. Unless their logsumexp has padding, it usually has nothing to do.
SDPA_DEVICE void finish_sequence(const FinishArgs& args, int batch, Range heads) {
  const Problem& problem = args.problem;
  const Varlen& varlen = problem.varlen;
  const Team warp{tile::lane_index(), 32};
  const Sequence whole =
      find_sequence(varlen, problem.band, varlen.query_rows, problem.pages ? problem.keys : varlen.key_rows, batch);
  const bool is_overlong = whole.queries > problem.queries || whole.keys > problem.most_keys();
  const Range queries{whole.query_start, whole.query_start + whole.queries};
  if (is_overlong && heads.begin == 0) warp.fill(args, queries, {whole.key_start, whole.key_start + whole.keys}, kNaN);

  const StatView& logsumexp = args.logsumexp;
  if (!logsumexp || (logsumexp.is_packed() && !is_overlong)) return;
  const int written = smaller(whole.queries, problem.queries);
#pragma unroll 1
  for (int head = heads.begin; head < heads.end; ++head) {
    float* row = logsumexp.row(batch, head, 0);
    if (is_overlong) warp.fill(row, logsumexp.is_packed() ? queries : Range{0, written}, NAN);
    if (!logsumexp.is_packed()) warp.fill(row, {written, logsumexp.length}, INFINITY);
  }
}

__global__ void __launch_bounds__(kThreads) finish_packed_kernel(const __grid_constant__ FinishArgs args) {
  begin_pass();
  if (is_broken(args)) return spoil_everything(args);
  clear_spare_rows(args);
  const int heads = args.problem.heads, shares = args.logsumexp && !args.logsumexp.is_packed() ? heads : 1;
  for (int64_t job = warp_in_grid(); job < int64_t{args.problem.batch} * shares; job += gridDim.x * kWarps) {
    Digits digits = digits_of(job);
    const int head = digits.take(shares);
    finish_sequence(args, static_cast<int>(digits.rest), {head, head + heads / shares});
  }
}

void finish(const FinishArgs& args, const cuda::Context& context) {
  cuda::launch_early<finish_packed_kernel>({2 * context.device.multiprocessors, kThreads}, args, context);
}

}  // namespace

void finish_packed(const ForwardParams& params, const cuda::Context& context) {
  const Problem& problem = params.problem;
  finish({problem, params.logsumexp, params.empty_logsumexp, like_queries(problem, params.out, problem.value_dim)},
         context);
}

void finish_packed(const BackwardParams& params, const cuda::Context& context) {
  const Problem& problem = params.problem;
  finish({.problem = problem,
          .by_query = like_queries(problem, params.grad_query, problem.head_dim),
          .by_key = {like_keys(problem, params.grad_key, problem.head_dim),
                     like_keys(problem, params.grad_value, problem.value_dim)},
          .needs_own_keys = problem.varlen.key_counts != nullptr},
         context);
}

}  // namespace sdpa_memeff::passes
