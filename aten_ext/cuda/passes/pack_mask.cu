// Packs a bool mask to bits: the copy that a backward pass reads, since the caller may change its own.
#include "cuda/passes/mask_reader.cuh"
#include "cuda/passes/pass.cuh"
#include "cuda/passes/utilities.h"

namespace sdpa_memeff::passes {
namespace {

constexpr int kChunks = 4;  // For each thread, which keeps enough loads in flight to reach memory speed.
constexpr int kKeys = kChunks * kChunk;

struct PackArgs {
  ScoreView from;
  MaskSpan span;
  uint64_t* to;
  int batch;
  int heads;
  int queries;
  int keys;

  SDPA_HOST_DEVICE int threads_per_row() const { return bit_words(keys) / (kKeys / 32); }
};

template <class Reader>
SDPA_DEVICE uint64_t read_keys(const unsigned char* first, int count, int64_t stride) {
  Reader readers[kChunks] = {};
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (i * kChunk < count) readers[i].load(first + i * kChunk * stride, count - i * kChunk, stride);
  }
  uint64_t bits = 0;
#pragma unroll
  for (int i = 0; i < kChunks; ++i) bits |= uint64_t{readers[i].bits() & 0xffff} << i * kChunk;
  return bits & ~uint64_t{0} >> (kKeys - count);
}

__global__ void __launch_bounds__(kThreads) pack_mask_kernel(const __grid_constant__ PackArgs args) {
  begin_pass();
  Digits digits = digits_of(thread_in_grid());
  const int key = digits.take(args.threads_per_row()) * kKeys;
  const int query = digits.take(args.queries);
  const int head = digits.take(args.heads);
  if (digits.rest >= static_cast<uint64_t>(args.batch)) return;

  const unsigned char* first = args.span.begin + args.from.offset(digits.rest, head, query, key);
  const int count = smaller(args.keys - key, kKeys);
  const bool aligned = reinterpret_cast<uintptr_t>(first) % kChunk == 0;
  uint64_t& bits = args.to[thread_in_grid()];
  if (count <= 0) {
    bits = 0;
  } else if (args.from.key_stride != 1 || !args.span.covers(first, count, aligned)) {
    bits = read_keys<BytewiseReader>(first, count, args.from.key_stride);
  } else if (aligned) {
    bits = read_keys<AlignedReader>(first, count, 1);
  } else {
    bits = read_keys<ShiftedReader>(first, count, 1);
  }
}

}  // namespace
}  // namespace sdpa_memeff::passes

void sdpa_memeff::cuda::pack_mask(const ScoreView& from, uint32_t* to, int batch, int heads, int queries, int keys,
                                  const Context& context) {
  using namespace passes;
  const PackArgs args{
      from, MaskSpan::of(from, batch, heads, queries, keys), reinterpret_cast<uint64_t*>(to), batch, heads, queries,
      keys};
  launch_early<pack_mask_kernel>(for_threads(int64_t{batch} * heads * queries * args.threads_per_row()), args, context);
}
