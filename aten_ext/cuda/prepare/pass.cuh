// What the linear-time passes in this folder have in common.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/tile/element.cuh"
#include "cuda/tile/fragment.cuh"

namespace sdpa_memeff::prepare {

inline constexpr int kThreads = 128;
inline constexpr int kWarps = kThreads / 32;

// The first statement of a pass that cuda::launch_early starts. The next kernel gets ready while this one runs.
SDPA_DEVICE void begin_pass() {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
}

SDPA_DEVICE int64_t thread_in_grid() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
SDPA_DEVICE int64_t warp_in_grid() { return int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; }

inline cuda::Launch for_threads(int64_t threads) { return {ceil_div<int64_t>(threads, kThreads), kThreads}; }
inline cuda::Launch for_warps(int64_t warps) { return for_threads(32 * warps); }

// Takes a flat index apart, fastest axis first.
struct Digits {
  uint64_t rest;

  SDPA_DEVICE int take(uint32_t size) {
    // 64-bit division costs five times as much.
    const uint64_t quotient = rest >> 32 ? rest / size : static_cast<uint32_t>(rest) / size;
    const int digit = static_cast<int>(rest - quotient * size);
    rest = quotient;
    return digit;
  }
};

SDPA_DEVICE Digits digits_of(int64_t index) { return {static_cast<uint64_t>(index)}; }

}  // namespace sdpa_memeff::prepare
