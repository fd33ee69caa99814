// Tests of cuda/ptx/{matrix,mma,async_copy}.cuh, and of the warp-wide intrinsics.
#include <bit>

#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/ptx/mma.cuh"
#include "instructions/harness.cuh"

namespace sdpa_memeff::check {
namespace {

// Row r of the 32 starts at element 8 * scattered(r).
SDPA_HOST_DEVICE int scattered(int row) { return row * 7 % 32; }

__global__ void move_matrices(uint32_t* const out) {
  const int lane = threadIdx.x;
  for (int i = 0; i < 8; ++i) shared<uint16_t>()[8 * scattered(lane) + i] = 8 * lane + i;
  __syncwarp();
  const uint32_t address = ptx::shared_address(shared<uint16_t>() + 8 * scattered(lane));
  uint32_t plain[4], transposed[4];
  ptx::load_matrices(plain, address);
  ptx::load_matrices_transposed(transposed, address);
  ptx::store_matrices_transposed(address + 512, plain);
  ptx::store_matrices(address + 1024, transposed);
  __syncwarp();
  for (int i = 0; i < 4; ++i) {
    out[4 * lane + i] = plain[i];
    out[128 + 4 * lane + i] = transposed[i];
    out[256 + 4 * lane + i] = shared<uint32_t>(512)[4 * scattered(lane) + i];
    out[384 + 4 * lane + i] = shared<uint32_t>(1024)[4 * scattered(lane) + i];
  }
}

TEST(matrices_move_between_registers_and_shared_memory) {
  const DeviceVector<uint16_t> out(1024);
  run_block<move_matrices>(32, 1536, reinterpret_cast<uint32_t*>(out.data()));
  expect_each("plain, transposed, stored both ways", out, [](int i) {
    const int lane = i / 8 % 32, matrix = i / 2 % 4, row = lane / 4, column = lane % 4 * 2 + i % 2;
    if (i < 256) return 64 * matrix + 8 * row + column;
    if (i < 512) return 64 * matrix + 8 * column + row;
    return lane / 8 * 64 + i % 8 * 8 + lane % 8;
  });
}

struct ProductArgs {
  const float* a;  // [16, 16]
  const float* b;  // [8, 16]
  float* d;        // [16, 8]
};

template <DType kType>
__global__ void multiply(const __grid_constant__ ProductArgs args) {
  const int g = threadIdx.x / 4, t = threadIdx.x % 4;
  const auto fragment = [&](const float* row, int half) {
    if constexpr (kType == DType::f32) {
      return __float_as_uint(row[4 * half + t]);
    } else {
      return ptx::pack<kType>(row[8 * half + 2 * t], row[8 * half + 2 * t + 1]);
    }
  };
  uint32_t a[4];
  float sums[4];
  for (int i = 0; i < 4; ++i) {
    a[i] = fragment(args.a + 16 * (g + i % 2 * 8), i / 2);
    sums[i] = args.d[8 * (g + i / 2 * 8) + 2 * t + i % 2];
  }
  if constexpr (kType == DType::f32) {
    ptx::mma_tf32(sums, a, fragment(args.b + 16 * g, 0), fragment(args.b + 16 * g, 1));
  } else {
    ptx::mma<kType>(sums, a, fragment(args.b + 16 * g, 0), fragment(args.b + 16 * g, 1));
  }
  for (int i = 0; i < 4; ++i) args.d[8 * (g + i / 2 * 8) + 2 * t + i % 2] = sums[i];
}

// `dropped_bits` are set in every operand, and must make no difference.
template <DType kType>
void check_product(int depth, uint32_t dropped_bits) {
  const auto operand = [&](int i) {
    float value = small_integer(i);
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    bits |= dropped_bits;
    std::memcpy(&value, &bits, 4);
    return value;
  };
  const DeviceVector<float> operands(tabulate<float>(384, operand)), d(tabulate<float>(128, [](int i) { return i; }));
  run_block<multiply<kType>>(32, 0, ProductArgs{operands.data(), operands.data() + 256, d.data()});
  expect_each("product", d, [&](int i) {
    float sum = i;
    for (int k = 0; k < depth; ++k) sum += small_integer(i / 8 * 16 + k) * small_integer(256 + i % 8 * 16 + k);
    return sum;
  });
}

TEST(mma_f16) { check_product<DType::f16>(16, 0); }
TEST(mma_bf16) { check_product<DType::bf16>(16, 0); }
TEST(mma_tf32_ignores_low_bits) { check_product<DType::f32>(8, 0x1fff); }

TEST(mma_truncates_its_sum) {
  // Rounding to nearest would give 2^24 + 4 for the true 2^24 + 3.5.
  const DeviceVector<float> a(tabulate<float>(256, [](int i) { return i % 16 ? 0 : 3.5f; }));
  const DeviceVector<float> b(std::vector<float>(128, 1)), d(std::vector<float>(128, 0x1p24f));
  run_block<multiply<DType::bf16>>(32, 0, ProductArgs{a.data(), b.data(), d.data()});
  expect_each("sum", d, [](int) { return 0x1p24f + 2; });
}

__global__ void round_words(uint32_t* words) { words[threadIdx.x] = ptx::round_for_tf32(words[threadIdx.x]) >> 13; }

TEST(round_for_tf32_rounds_and_never_overflows) {
  // Just above 1, just below the next TF32 number and its negative, FLT_MAX, and infinity.
  const DeviceVector<uint32_t> words({0x3f800400, 0x3f801c00, 0xbf801c00, 0x7f7fffff, 0x7f800000});
  run_block<round_words>(5, 0, words.data());
  expect_equal<uint32_t>("TF32 bits", words.read(), {0x1fc00, 0x1fc01, 0x5fc01, 0x3fbff, 0x3fc00});
}

struct CopyArgs {
  const int* from;
  int* to;
};

__global__ void copy_and_reverse(const __grid_constant__ CopyArgs args) {
  const int thread = threadIdx.x;
  const bool exists = thread % 3;
  ptx::copy_async(ptx::shared_address(shared<int>() + 4 * thread), exists ? args.from + 4 * thread : nullptr, exists);
  ptx::wait_for_copies();
  __syncthreads();
  for (int i = thread; i < 256; i += 64) args.to[i] = shared<int>()[255 - i];
}

TEST(copy_async_copies_or_zeroes) {
  const DeviceVector<int> from(tabulate<int>(256, [](int i) { return i + 1; })), to(256);
  run_block<copy_and_reverse>(64, 1024, CopyArgs{from.data(), to.data()});
  expect_each("copy", to, [](int i) { return (255 - i) / 4 % 3 ? 256 - i : 0; });
}

__global__ void copy_parts(const __grid_constant__ CopyArgs args) {
  const int at = 4 * threadIdx.x;
  ptx::copy_async_part(ptx::shared_address(shared<int>() + at), args.from + at, threadIdx.x % 9 * 2);
  ptx::wait_for_copies();
  for (int i = at; i < at + 4; ++i) args.to[i] = shared<int>()[i];
}

TEST(copy_async_part_zeroes_the_rest) {
  const DeviceVector<int> from(std::vector<int>(128, -1)), to(128);
  run_block<copy_parts>(32, 512, CopyArgs{from.data(), to.data()});
  expect_each("copy", to, [](int i) {
    const int bytes = i / 4 % 9 * 2 - i % 4 * 4;
    return bytes >= 4 ? -1 : bytes == 2 ? 0xffff : 0;
  });
}

__global__ void copy_in_groups(const __grid_constant__ CopyArgs args) {
  for (int group = 0; group <= 2; ++group) {
    const int at = 128 * group + 4 * threadIdx.x;
    if (group < 2) ptx::copy_async(ptx::shared_address(shared<int>() + at), args.from + at, true);
    ptx::end_copy_group();
    ptx::wait_for_earlier_groups();
    for (int i = at - 128; group > 0 && i < at - 124; ++i) args.to[i] = shared<int>()[i];
  }
}

TEST(copies_land_group_by_group) {
  const DeviceVector<int> from(tabulate<int>(256, [](int i) { return i + 1; })), to(256);
  run_block<copy_in_groups>(32, 1024, CopyArgs{from.data(), to.data()});
  expect_each("copy", to, [](int i) { return i + 1; });
}

constexpr int kIntrinsics = 14;

__global__ void use_intrinsics(int* const out) {
  const int lane = threadIdx.x % 32;
  int* to = out + kIntrinsics * threadIdx.x;
  to[0] = __shfl_sync(~0u, lane, 11, 8);
  to[1] = __shfl_xor_sync(~0u, lane, 5);
  to[2] = __shfl_up_sync(~0u, lane, 3);
  to[3] = __shfl_down_sync(~0u, lane, 3, 16);
  to[4] = __ballot_sync(~0u, lane % 4 == 1);
  to[5] = __any_sync(~0u, lane == 9) + 2 * __all_sync(~0u, lane != 9);
  to[6] = __reduce_min_sync(~0u, 5 - lane) + 100 * __reduce_max_sync(~0u, 5 - lane);
  to[7] = lane < 16 ? __reduce_or_sync(0xffffu, 1u << lane) : __reduce_and_sync(0xffff0000u, 32u + lane);
  to[8] = !!__syncthreads_or(threadIdx.x == 40) + 2 * !!__syncthreads_and(threadIdx.x != 40);
  to[9] = __byte_perm(0x33221100, 0x77665544, 0x7130 + lane % 8);
  to[10] = __funnelshift_r(0, 1, 32 + lane) + __funnelshift_l(1u << 31, 0, lane);
  to[11] = __funnelshift_rc(0, 1, 2 * lane) + __funnelshift_lc(1u << 31, 0, 40);
  to[12] = __brev(1u << lane);
  to[13] = __popc(lane) + 8 * __ffs(lane) + 64 * __clz(lane);
}

TEST(intrinsics) {
  const DeviceVector<int> out(64 * kIntrinsics);
  run_block<use_intrinsics>(64, 0, out.data());
  expect_each("results", out, [](int i) {
    const unsigned lane = i / kIntrinsics % 32;
    const int64_t expected[kIntrinsics] = {
        lane / 8 * 8 + 3,
        lane ^ 5,
        lane < 3 ? lane : lane - 3,
        lane % 16 < 13 ? lane + 3 : lane,
        0x22222222,
        1,
        500 - 26,
        lane < 16 ? 0xffff : 48,
        1,
        0x77113300 + 0x11 * (lane % 8),
        lane ? (1u << (32 - lane)) + (1u << (lane - 1)) : 0,
        (lane == 0   ? 0
         : lane < 16 ? 1u << (32 - 2 * lane)
                     : 1) +
            (1u << 31),
        1u << (31 - lane),
        std::popcount(lane) + (lane ? 8 * std::countr_zero(lane) + 8 : 0) + 64 * std::countl_zero(lane),
    };
    return expected[i % kIntrinsics];
  });
}

}  // namespace
}  // namespace sdpa_memeff::check
