// Warpgroup matrix products (sm90a): D[64, N] (+)= A[64, 16] B[16, N], asynchronously, with fp32 accumulators.
#pragma once

#include "core/views.h"
#include "cuda/ptx/common.cuh"

namespace sdpa_memeff::ptx {

// Which way an operand's rows run in shared memory: along the summed dimension, or along M (for A) or N (for B).
enum class Major { k, mn };

// Orders this warpgroup's earlier register accesses before its next product.
SDPA_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

SDPA_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// All but the latest kPending committed groups have finished.
template <int kPending>
SDPA_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

template <DType kType>
struct TypeName {
  static constexpr char value[] = "bf16";
};

template <>
struct TypeName<DType::f16> {
  static constexpr char value[] = "f16";
};

// Inline assembly wants every accumulator spelled out, so macros stamp out two overloads for each N that is a multiple
// of 16. `d` is float[N / 2]; `b` is a shared-memory descriptor; `a` is one too, or a fragment in registers.
//
//   wgmma<kType, kMajorA, kMajorB>(d, uint64_t a, b, accumulate)
//   wgmma<kType, kMajorB>(d, uint32_t a[4], b, accumulate)

// clang-format off
#define SDPA_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SDPA_NAMES_32 SDPA_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SDPA_NAMES_48 SDPA_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SDPA_NAMES_64 SDPA_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SDPA_NAMES_80 SDPA_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SDPA_NAMES_96 SDPA_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SDPA_NAMES_112 SDPA_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SDPA_NAMES_128 SDPA_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SDPA_NAMES_144 SDPA_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SDPA_NAMES_160 SDPA_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define SDPA_NAMES_176 SDPA_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define SDPA_NAMES_192 SDPA_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define SDPA_NAMES_208 SDPA_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define SDPA_NAMES_224 SDPA_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define SDPA_NAMES_240 SDPA_NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define SDPA_NAMES_256 SDPA_NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define SDPA_EIGHT(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define SDPA_VALUES_16 SDPA_EIGHT(0)
#define SDPA_VALUES_32 SDPA_VALUES_16, SDPA_EIGHT(8)
#define SDPA_VALUES_48 SDPA_VALUES_32, SDPA_EIGHT(16)
#define SDPA_VALUES_64 SDPA_VALUES_48, SDPA_EIGHT(24)
#define SDPA_VALUES_80 SDPA_VALUES_64, SDPA_EIGHT(32)
#define SDPA_VALUES_96 SDPA_VALUES_80, SDPA_EIGHT(40)
#define SDPA_VALUES_112 SDPA_VALUES_96, SDPA_EIGHT(48)
#define SDPA_VALUES_128 SDPA_VALUES_112, SDPA_EIGHT(56)
#define SDPA_VALUES_144 SDPA_VALUES_128, SDPA_EIGHT(64)
#define SDPA_VALUES_160 SDPA_VALUES_144, SDPA_EIGHT(72)
#define SDPA_VALUES_176 SDPA_VALUES_160, SDPA_EIGHT(80)
#define SDPA_VALUES_192 SDPA_VALUES_176, SDPA_EIGHT(88)
#define SDPA_VALUES_208 SDPA_VALUES_192, SDPA_EIGHT(96)
#define SDPA_VALUES_224 SDPA_VALUES_208, SDPA_EIGHT(104)
#define SDPA_VALUES_240 SDPA_VALUES_224, SDPA_EIGHT(112)
#define SDPA_VALUES_256 SDPA_VALUES_240, SDPA_EIGHT(120)

#define SDPA_WGMMA(N, TYPE, ADD, B, MAJOR_B, A0, A1, A2, A3)                                                        \
  template <DType kType, Major kMajorA, Major kMajorB>                                                              \
  SDPA_DEVICE void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b, bool accumulate) {                              \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #ADD ", 0;\n"                                               \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.%" #TYPE ".%" #TYPE " {" SDPA_NAMES_##N "}, "      \
                 "%" #A0 ", %" #B ", add, 1, 1, %" #A1 ", %" #MAJOR_B "; }"                                         \
                 : SDPA_VALUES_##N                                                                                  \
                 : "C"(TypeName<kType>::value), "r"(int{accumulate}), "l"(b), "n"(int{kMajorB == Major::mn}),       \
                   "l"(a), "n"(int{kMajorA == Major::mn}));                                                         \
  }                                                                                                                 \
  template <DType kType, Major kMajorB>                                                                             \
  SDPA_DEVICE void wgmma(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b, bool accumulate) {                  \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #ADD ", 0;\n"                                               \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.%" #TYPE ".%" #TYPE " {" SDPA_NAMES_##N "}, "      \
                 "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", add, 1, 1, %" #MAJOR_B "; }"                   \
                 : SDPA_VALUES_##N                                                                                  \
                 : "C"(TypeName<kType>::value), "r"(int{accumulate}), "l"(b), "n"(int{kMajorB == Major::mn}),       \
                   "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                                     \
  }

SDPA_WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
SDPA_WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
SDPA_WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31)
SDPA_WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
SDPA_WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47)
SDPA_WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
SDPA_WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63)
SDPA_WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
SDPA_WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79)
SDPA_WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87)
SDPA_WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95)
SDPA_WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)
SDPA_WGMMA(208, 104, 105, 106, 107, 108, 109, 110, 111)
SDPA_WGMMA(224, 112, 113, 114, 115, 116, 117, 118, 119)
SDPA_WGMMA(240, 120, 121, 122, 123, 124, 125, 126, 127)
SDPA_WGMMA(256, 128, 129, 130, 131, 132, 133, 134, 135)
// clang-format on

}  // namespace sdpa_memeff::ptx
