#include "cuda/passes/counter.h"
#include "cuda/passes/pass.cuh"

namespace sdpa_memeff::passes {
namespace {

__global__ void clear_counter_kernel(int* counter) {
  begin_pass();
  *counter = 0;
}

}  // namespace

void clear_counter(int* counter, const cuda::Context& context) {
  cuda::launch_early<clear_counter_kernel>({1, 1}, counter, context);
}

}  // namespace sdpa_memeff::passes
