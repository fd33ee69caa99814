// The dropout stream outside the attention kernels.
#include "cuda/passes/pass.cuh"
#include "cuda/passes/utilities.h"

namespace sdpa_memeff::cuda {
namespace {

struct SaveArgs {
  const int64_t* seed;
  const int64_t* offset;
  uint64_t increment;
  int64_t* saved_seed;
  int64_t* saved_offset;
};

__global__ void save_generator_kernel(const __grid_constant__ SaveArgs args) {
  *args.saved_seed = *args.seed;
  *args.saved_offset = static_cast<int64_t>((*args.offset + args.increment) | kOffsetMark);
}

struct FillArgs {
  float* uniforms;
  int64_t count;
  Range queries;
  int keys;
  Dropout dropout;
};

__global__ void __launch_bounds__(passes::kThreads) fill_uniforms_kernel(const __grid_constant__ FillArgs args) {
  const int64_t index = passes::thread_in_grid();
  if (index >= args.count) return;
  passes::Digits digits = passes::digits_of(index);
  const int key = digits.take(args.keys),
            query = args.queries.begin + digits.take(args.queries.end - args.queries.begin);
  args.uniforms[index] = DropoutStream(args.dropout).uniform(static_cast<uint32_t>(digits.rest), query, key);
}

}  // namespace

void save_generator_state(const int64_t* seed, const int64_t* offset, uint64_t increment, int64_t* saved_seed,
                          int64_t* saved_offset, void* stream) {
  launch<save_generator_kernel>({1, 1}, SaveArgs{seed, offset, increment, saved_seed, saved_offset}, stream);
}

void fill_dropout_uniforms(float* uniforms, int64_t batch_heads, Range queries, int keys, const Dropout& dropout,
                           void* stream) {
  const int64_t count = batch_heads * (queries.end - queries.begin) * keys;
  if (count == 0) return;
  launch<fill_uniforms_kernel>(passes::for_threads(count), FillArgs{uniforms, count, queries, keys, dropout}, stream);
}

}  // namespace sdpa_memeff::cuda
