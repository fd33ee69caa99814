// Warp-wide products on the tensor cores, for sm80 and later: sums += A * B, with A of 16 rows and B of 8 columns.
//
// With g = lane / 4 and t = lane % 4, `sums` points to a lane's four elements: columns 2t and 2t + 1 of row g, then
// those of row g + 8.
#pragma once

#include "core/views.h"
#include "cuda/ptx/common.cuh"

namespace sdpa_memeff::ptx {

// Depth 16, in pairs of 16-bit numbers. a[i] holds depths 2t + 8 * (i / 2) and the next of row g + 8 * (i % 2); b0
// holds depths 2t and 2t + 1 of column g, and b1 the two that are 8 further.
template <DType kType>
SDPA_DEVICE void mma(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (kType == DType::f16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

// Depth 8, in fp32 numbers whose low 13 bits are ignored. a[i] holds depth t + 4 * (i / 2) of row g + 8 * (i % 2); b0
// holds depth t of column g, and b1 depth t + 4.
SDPA_DEVICE void mma_tf32(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// A word that mma_tf32 reads as about the nearest TF32 number: it adds between 0.36 and 0.72 of a TF32 step. Unlike
// cvt.rna.tf32 this is one machine instruction, and since it rounds towards zero it cannot overflow.
SDPA_DEVICE uint32_t round_for_tf32(uint32_t word) {
  return __float_as_uint(__fmaf_rz(__uint_as_float(word), 0x1.7p-12f, __uint_as_float(word)));
}

}  // namespace sdpa_memeff::ptx
