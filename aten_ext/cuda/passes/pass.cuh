// What the linear-time passes in this folder have in common.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/tile/element.cuh"
#include "cuda/tile/fragment.cuh"

namespace sdpa_memeff::passes {

inline constexpr int kThreads = 128;
inline constexpr int kWarps = kThreads / 32;

// The first statement of a pass that cuda::launch_early starts. The next kernel gets ready while this one runs.
SDPA_DEVICE void begin_pass() {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
}

SDPA_DEVICE int64_t thread_in_grid() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
SDPA_DEVICE int64_t warp_in_grid() { return int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; }

// For a pass beside an attention kernel, which goes forwards: each then starts on what the other left in the L2 cache.
SDPA_DEVICE int64_t block_from_the_end() { return gridDim.x - 1 - blockIdx.x; }

inline cuda::Launch for_threads(int64_t threads) { return {ceil_div<int64_t>(threads, kThreads), kThreads}; }
inline cuda::Launch for_warps(int64_t warps) { return for_threads(32 * warps); }

template <class T, class Combine>
SDPA_DEVICE T across_warp(T value, Combine combine) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(tile::kAllLanes, value, distance));
  return value;
}

// This lane's part of the dot product of two rows that its quad shares. A known bound on `channels` saves the loop.
template <DType kType, int kMostChannels = 0>
SDPA_DEVICE float quad_share_of_dot(const tile::Element<kType>* a, const tile::Element<kType>* b, int channels) {
  using Chunk = tile::Chunk<kType>;
  float sum = 0.f;
  const auto add = [&](int channel) {
    const Chunk x = Chunk::load(a + channel), y = Chunk::load(b + channel);
#pragma unroll
    for (int i = 0; i < Chunk::kCount; ++i) sum = fmaf(x.values[i], y.values[i], sum);
  };
  const int first = threadIdx.x % 4 * Chunk::kCount;
  if constexpr (kMostChannels > 0) {
#pragma unroll
    for (int past = 0; past < kMostChannels; past += 4 * Chunk::kCount) {
      const float before = sum;  // A branch would keep the loads from starting together.
      add(smaller(first + past, channels - Chunk::kCount));
      if (first + past >= channels) sum = before;
    }
  } else {
#pragma unroll 4
    for (int channel = first; channel < channels; channel += 4 * Chunk::kCount) add(channel);
  }
  return sum;
}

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

}  // namespace sdpa_memeff::passes
