// The host twin of aten_ext/cuda/ptx/wgmma.cuh.
#pragma once

#include "core/views.h"
#include "cuda/ptx/common.cuh"

namespace sdpa_memeff::ptx {

enum class Major { k, mn };

void wgmma_fence();
void wgmma_commit();
void wgmma_wait(int pending);

template <int kPending>
void wgmma_wait() {
  wgmma_wait(kPending);
}

// What all threads of a warpgroup must agree on.
struct WgmmaForm {
  DType type;
  int n;
  Major major_a;
  Major major_b;
  uint64_t a;  // Zero when A is in registers.
  uint64_t b;
  bool accumulate;

  bool operator==(const WgmmaForm&) const = default;
};

void issue_wgmma(const WgmmaForm& form, float* d, const uint32_t* a);

template <DType kType, Major kMajorA, Major kMajorB, int kSize>
  requires(kSize % 8 == 0 && kSize <= 128)
void wgmma(float (&d)[kSize], uint64_t a, uint64_t b, bool accumulate) {
  issue_wgmma({kType, 2 * kSize, kMajorA, kMajorB, a, b, accumulate}, d, nullptr);
}

template <DType kType, Major kMajorB, int kSize>
  requires(kSize % 8 == 0 && kSize <= 128)
void wgmma(float (&d)[kSize], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  issue_wgmma({kType, 2 * kSize, Major::k, kMajorB, 0, b, accumulate}, d, a);
}

}  // namespace sdpa_memeff::ptx
