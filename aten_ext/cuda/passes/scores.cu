#include "cuda/passes/pass.cuh"
#include "cuda/passes/scores.h"
#include "cuda/passes/utilities.h"

namespace sdpa_memeff::passes {
namespace {

constexpr int kChunkBytes = 16;
constexpr int kSectorChunks = 2;

struct CopyArgs {
  ScoreView from;  // Absent for zeros.
  ScoreView to;
  int batch;
  int heads;
  int queries;
  int keys;
  bool heads_inner;  // In the source.
  bool aligned;      // The target's rows are.
  int width;         // Of the target's rows, with their padding.
};

template <class Element>
SDPA_HOST_DEVICE int sectors_per_row(const CopyArgs& args) {
  return ceil_div<int>(args.keys, kSectorChunks * kChunkBytes / sizeof(Element));
}

// A thread gathers 16 bytes of the target. Neighbouring threads are ordered to read neighbouring parts of the source,
// so the L1 cache does the transposing.
template <class Element>
__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ CopyArgs args) {
  constexpr int kCount = kChunkBytes / sizeof(Element);
  Digits digits = digits_of(thread_in_grid() / kSectorChunks);
  int head = args.heads_inner ? digits.take(args.heads) : 0;
  const int key = (digits.take(sectors_per_row<Element>(args)) * kSectorChunks + threadIdx.x % kSectorChunks) * kCount;
  const int query = digits.take(args.queries);
  if (!args.heads_inner) head = digits.take(args.heads);
  const int64_t batch = digits.rest;
  if (batch >= args.batch) return;

  struct alignas(kChunkBytes) {
    Element values[kCount];
  } chunk{};
  if (args.from) {
    const Element* source = static_cast<const Element*>(args.from.data) + args.from.offset(batch, head, query, key);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (key + i < args.keys) chunk.values[i] = __ldg(source + i * args.from.key_stride);
    }
  }
  Element* target = static_cast<Element*>(args.to.data) + args.to.offset(batch, head, query, key);
  if (args.aligned && key + kCount <= args.width) {
    *reinterpret_cast<decltype(chunk)*>(target) = chunk;
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (key + i < args.width) target[i] = chunk.values[i];
    }
  }
}

template <class Element>
void launch_copy_of(const CopyArgs& args, void* stream) {
  const int64_t rows = int64_t{args.batch} * args.heads * args.queries;
  cuda::launch<copy_kernel<Element>>(for_threads(rows * sectors_per_row<Element>(args) * kSectorChunks), args, stream);
}

void launch_copy(const CopyArgs& args, void* stream) {
  if (args.to.dtype == DType::f32) return launch_copy_of<uint32_t>(args, stream);
  if (args.to.dtype == DType::boolean) return launch_copy_of<uint8_t>(args, stream);
  launch_copy_of<uint16_t>(args, stream);
}

}  // namespace

void clear_scores(const ScoreView& to, const Problem& problem, const cuda::Context& context) {
  launch_copy(
      {{}, to, problem.batch, problem.heads, problem.queries, problem.keys, false, to.has_aligned_rows(), problem.keys},
      context.stream);
}

}  // namespace sdpa_memeff::passes

void sdpa_memeff::cuda::copy_scores(const ScoreView& from, const ScoreView& to, int batch, int heads, int queries,
                                    int keys, void* stream) {
  const bool heads_inner = from.head_stride != 0 && from.head_stride < from.key_stride;
  // Filling the padding is faster, because a sector that is written only in part has to be read first.
  passes::launch_copy({from, to, batch, heads, queries, keys, heads_inner, to.has_aligned_rows(), round_up(keys, 8)},
                      stream);
}
