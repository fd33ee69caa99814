// Kernels for the test of tools/check_ptxas.py: one that is sound, and one with each fault.
#include <cstdio>

#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/wgmma.cuh"

using namespace sdpa_memeff;

template <bool kCalls>
__device__ void multiply(float* out, uint64_t a, int count) {
  float d[8] = {};
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    ptx::wgmma_fence();
    ptx::wgmma<DType::f16, ptx::Major::k, ptx::Major::k>(d, a, a + i, true);
    if (kCalls) printf("ptxas cannot keep a product in flight across a call");
    ptx::wgmma<DType::f16, ptx::Major::k, ptx::Major::k>(d, a, a + 2 * i, true);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
  }
  for (int i = 0; i < 8; ++i) out[i] = d[i];
}

extern "C" __global__ void sound(float* out, uint64_t a, int count) { multiply<false>(out, a, count); }
extern "C" __global__ void serialised(float* out, uint64_t a, int count) { multiply<true>(out, a, count); }

// An array with a run-time index lives in local memory.
template <bool kInLoop>
__device__ void use_local_memory(float* out, const uint32_t* in, int count) {
  uint32_t table[64];
  for (int i = 0; i < 64; ++i) table[i] = in[i * count];
  const uint32_t a[4] = {in[0], in[1], in[2], table[count % 64]};
  float d[4] = {};
#pragma unroll 1
  for (int i = 0; i < count; ++i) ptx::mma<DType::f16>(d, a, in[i], kInLoop ? table[in[i] % 64] : i);
  for (int i = 0; i < 4; ++i) out[i] = d[i];
}

extern "C" __global__ void spills_once(float* out, const uint32_t* in, int count) {
  use_local_memory<false>(out, in, count);
}
extern "C" __global__ void spills_in_loop(float* out, const uint32_t* in, int count) {
  use_local_memory<true>(out, in, count);
}
