// Synchronisation and reductions between blocks.
#include "cuda/ptx/global.cuh"

#include "runtime/machine.h"

namespace sdpa_memeff::ptx {

using namespace emulator;

namespace {

void add_vector(float* to, std::initializer_list<float> terms) {
  require_capability(90, "red.global.add on a vector");
  if (reinterpret_cast<uintptr_t>(to) % (4 * terms.size())) fail("reduce_add's address is not aligned to its vector");
  float sums[4];
  copy_global(sums, to, 4 * terms.size());
  for (int i = 0; float term : terms) sums[i++] += term;
  std::memcpy(to, sums, 4 * terms.size());
}

}  // namespace

void acquire_at_least(const int* flag, int value) {
  this_thread().flag = flag;
  while (*flag < value) suspend(Wait::global_flag, 0, value);
}

void release(int* flag, int value) { *flag = value; }

void release_adding(int* flag, int amount) { *flag += amount; }

void reduce_add(float* to, float a, float b, float c, float d) { add_vector(to, {a, b, c, d}); }

void wait_for_previous_kernel() { this_block().awaits_previous_kernel = false; }

}  // namespace sdpa_memeff::ptx
