// Tests of cuda/ptx/wgmma.cuh, on tiles that the TMA laid out.
#include "cuda/ptx/wgmma.cuh"

#include <utility>

#include "emulator/narrow_floats.h"
#include "instructions/tensor_map.cuh"

namespace sdpa_memeff::check {
namespace {

using ptx::Major;

constexpr int kDepth = 64;
constexpr int kOffsetOfB = 64 * kDepth * 2, kOffsetOfBarrier = kOffsetOfB + 256 * kDepth * 2;

struct Form {
  DType type;
  int n;
  Major major_a;
  Major major_b;
};

struct ProductArgs {
  CUtensorMap a, b;
  const uint32_t* a_pairs;  // [64, kDepth / 2]
  int swizzle;
  int first_column;  // Of B's 256.
  float* d;          // [64, n]
};

// A tile is a row of panels, each as wide as the swizzle. `first` is a row of A or a column of B.
SDPA_DEVICE uint64_t describe(uint32_t tile, Major major, int extent, int swizzle, int first, int k) {
  const int row = major == Major::k ? first : k, byte = 2 * (major == Major::k ? k : first);
  const uint64_t panel = (major == Major::k ? extent : kDepth) * swizzle;
  const uint64_t start = tile + byte / swizzle * panel + row * swizzle + byte % swizzle;
  const uint64_t mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : 3, eight_rows = 8 * swizzle;
  return start >> 4 | (major == Major::k ? 1 : panel >> 4) << 16 | eight_rows >> 4 << 32 | mode << 62;
}

// D = 2 A B, as two groups.
template <DType kType, int kN, Major kMajorA, Major kMajorB, bool kFromRegisters>
__global__ void multiply(const __grid_constant__ ProductArgs args) {
  ptx::MBarrier& loaded = make_barrier(kOffsetOfBarrier);
  const uint32_t a = ptx::shared_address(shared<char>()), b = a + kOffsetOfB;
  if (threadIdx.x == 0) {
    ptx::mbarrier_arrive_expecting(loaded, kOffsetOfBarrier);
    ptx::tma_load(a, args.a, 0, 0, 0, 0, loaded);
    ptx::tma_load(b, args.b, 0, 0, 0, 0, loaded);
  }
  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
  uint32_t fragments[kDepth / 16][4];
#pragma unroll
  for (int i = 0; i < kDepth / 4; ++i) {
    fragments[i / 4][i % 4] = args.a_pairs[(row + i % 2 * 8) * kDepth / 2 + i / 2 * 4 + pair];
    ptx::pin(fragments[i / 4][i % 4]);
  }
  float d[kN / 2];
#pragma unroll
  for (float& value : d) value = NAN, ptx::pin(value);
  ptx::mbarrier_wait(loaded, 0);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < 2 * kDepth / 16; ++step) {
    const int k = step * 16 % kDepth;
    const uint64_t right = describe(b, kMajorB, 256, args.swizzle, args.first_column, k);
    if constexpr (kFromRegisters) {
      ptx::wgmma<kType, kMajorB>(d, fragments[k / 16], right, step > 0);
    } else {
      ptx::wgmma<kType, kMajorA, kMajorB>(d, describe(a, kMajorA, 64, args.swizzle, 0, k), right, step > 0);
    }
    if (k == kDepth - 16) ptx::wgmma_commit();
  }
  ptx::wgmma_wait<1>();
  ptx::wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < kN / 2; ++i) {
    ptx::pin(d[i]);
    args.d[(row + i / 2 % 2 * 8) * kN + i / 4 * 8 + 2 * pair + i % 2] = d[i];
  }
}

float a_at(int row, int k) { return small_integer(row * kDepth + k); }
float b_at(int column, int k) { return small_integer(5000 + column * kDepth + k); }

DeviceVector<uint16_t> upload(DType type, Major major, int extent, float (*at)(int, int)) {
  return DeviceVector<uint16_t>(tabulate<uint16_t>(extent * kDepth, [&](int i) {
    return emulator::narrow(type, major == Major::k ? at(i / kDepth, i % kDepth) : at(i % extent, i / extent));
  }));
}

CUtensorMap map_panels(uint16_t* data, Major major, uint32_t extent, uint32_t swizzle) {
  const uint32_t columns = major == Major::k ? kDepth : extent, rows = extent * kDepth / columns;
  const uint32_t width = swizzle / 2, panels = columns / width;
  return make_map(data, {{width, rows, panels, 1}, {2 * columns, swizzle, 16}, {width, rows, panels, 1}, int(swizzle)});
}

void check_product(const Form& form, void (*run)(int, int, const ProductArgs&), int swizzle, int first_column) {
  const auto a = upload(form.type, form.major_a, 64, a_at), b = upload(form.type, form.major_b, 256, b_at);
  const DeviceVector<float> d(64 * form.n);
  run(128, kOffsetOfBarrier + 8,
      {map_panels(a.data(), form.major_a, 64, swizzle), map_panels(b.data(), form.major_b, 256, swizzle),
       reinterpret_cast<uint32_t*>(a.data()), swizzle, first_column, d.data()});
  const std::string what = "n " + std::to_string(form.n) + ", swizzle " + std::to_string(swizzle) + ", first column " +
                           std::to_string(first_column);
  expect_each(what, d, [&](int i) {
    float sum = 0;
    for (int k = 0; k < kDepth; ++k) sum += 2 * a_at(i / form.n, k) * b_at(first_column + i % form.n, k);
    return sum;
  });
}

template <DType kType, int kN, Major kMajorA, Major kMajorB, bool kFromRegisters = false>
void check_form(int swizzle = 128, int first_column = 0) {
  check_product({kType, kN, kMajorA, kMajorB},
                run_block<multiply<kType, kN, kMajorA, kMajorB, kFromRegisters>, ProductArgs>, swizzle, first_column);
}

template <Major kMajorB, bool kFromRegisters, int... kSteps>
void check_widths(std::integer_sequence<int, kSteps...>) {
  (check_form<kSteps % 2 ? DType::bf16 : DType::f16, 16 * (kSteps + 1), Major::k, kMajorB, kFromRegisters>(), ...);
}

TEST(wgmma_from_shared_memory_at_every_width) { check_widths<Major::k, false>(std::make_integer_sequence<int, 16>()); }
TEST(wgmma_from_registers_at_every_width) { check_widths<Major::mn, true>(std::make_integer_sequence<int, 16>()); }

TEST(wgmma_transposes) {
  check_form<DType::bf16, 80, Major::mn, Major::k>();
  check_form<DType::bf16, 80, Major::mn, Major::mn>();
  check_form<DType::bf16, 80, Major::k, Major::mn>();
  check_form<DType::bf16, 80, Major::k, Major::k, true>();
}

TEST(wgmma_starts_inside_a_tile) {
  check_form<DType::bf16, 80, Major::mn, Major::k>(128, 40);
  check_form<DType::bf16, 80, Major::k, Major::mn>(128, 128);
  for (int first : {16, 32, 48, 112}) check_form<DType::f16, 16, Major::k, Major::mn, true>(128, first);
  check_form<DType::bf16, 32, Major::k, Major::mn, true>(128, 96);
}

TEST(wgmma_with_narrow_swizzles) {
  for (int swizzle : {64, 32}) {
    check_form<DType::bf16, 80, Major::mn, Major::k>(swizzle);
    check_form<DType::bf16, 80, Major::k, Major::mn>(swizzle);
  }
}

}  // namespace
}  // namespace sdpa_memeff::check
