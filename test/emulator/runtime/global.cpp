// Synchronisation and reductions between blocks.
#include "cuda/ptx/global.cuh"

#include "runtime/machine.h"

namespace sdpa_memeff::ptx {

using namespace emulator;

namespace {

void add_vector(float* to, std::initializer_list<float> terms) {
  if (terms.size() > 1) require_capability(90, "red.global.add on a vector");
  require_previous_kernel("reduce_add");
  if (reinterpret_cast<uintptr_t>(to) % (4 * terms.size())) fail("reduce_add's address is not aligned to its vector");
  float sums[4];
  copy_global(sums, to, 4 * terms.size());
  for (int i = 0; float term : terms) sums[i++] += term;
  std::memcpy(to, sums, 4 * terms.size());
}

}  // namespace

// Where the GPU would give up polling and trap, the scheduler reports a deadlock.
void acquire_at_least(const int* flag, int value) {
  require_previous_kernel("acquire_at_least");
  this_thread().flag = flag;
  while (*flag < value) suspend(Wait::global_flag, 0, value);
}

void release(int* flag, int value) {
  require_previous_kernel("release");
  *flag = value;
  yield_to_other_blocks();
}

void release_adding(int* flag, int amount) { release(flag, *flag + amount); }

void reduce_add(float* to, float term) { add_vector(to, {term}); }
void reduce_add(float* to, float a, float b, float c, float d) { add_vector(to, {a, b, c, d}); }

void wait_for_previous_kernel() {
  this_thread().awaits_previous_kernel = false;
  watch_accesses();
}

}  // namespace sdpa_memeff::ptx
