// Tests of cuda/ptx/tma.cuh.
#include "cuda/ptx/global.cuh"
#include "instructions/tensor_map.cuh"

namespace sdpa_memeff::check {
namespace {

constexpr int kTileBytes = 16384;
constexpr uint32_t kUntouched = 0xfefefefe;

struct BoxArgs {
  CUtensorMap map;
  int corner[4];
  int bytes;
  uint32_t* image;    // Of shared memory.
  int gap_bytes = 0;  // In the image, between rows that are narrower than their swizzle.
};

__global__ void load_box(const __grid_constant__ BoxArgs args) {
  for (int i = threadIdx.x; i < args.bytes / 4; i += blockDim.x) shared<uint32_t>()[i] = kUntouched;
  ptx::MBarrier& done = make_barrier(kTileBytes);
  if (threadIdx.x == 0) {
    const int* at = args.corner;
    ptx::prefetch_tensor_map(args.map);
    ptx::mbarrier_arrive_expecting(done, args.bytes - args.gap_bytes);
    ptx::tma_load(ptx::shared_address(shared<char>()), args.map, at[0], at[1], at[2], at[3], done);
  }
  ptx::mbarrier_wait(done, 0);
  for (int i = threadIdx.x; i < args.bytes / 4; i += blockDim.x) args.image[i] = shared<uint32_t>()[i];
}

__global__ void store_box(const __grid_constant__ BoxArgs args) {
  for (int i = threadIdx.x; i < args.bytes / 4; i += blockDim.x) shared<uint32_t>()[i] = args.image[i];
  ptx::fence_async_shared();
  __syncthreads();
  if (threadIdx.x == 0) {
    const int* at = args.corner;
    ptx::tma_store(args.map, at[0], at[1], at[2], at[3], ptx::shared_address(shared<char>()));
    ptx::bulk_commit();
    ptx::bulk_wait<0>();
  }
}

// The elements from one row of a box to the next in shared memory.
template <class T>
int pitch_of(const MapShape& shape) {
  return larger<int>(shape.box[0], shape.swizzle / sizeof(T));
}

// Calls visit(position in shared memory, position in the tensor or -1) for each element of a box.
template <class T, class Visit>
void walk_box(const MapShape& shape, const int (&corner)[4], Visit visit) {
  const int count = shape.box[0] * shape.box[1] * shape.box[2] * shape.box[3];
  for (int i = 0; i < count; ++i) {
    int64_t position = 0;
    bool inside = true;
    for (int axis = 0, rest = i; axis < 4; rest /= shape.box[axis++]) {
      const int64_t at = corner[axis] + static_cast<int>(rest % shape.box[axis]);
      inside &= at >= 0 && at < static_cast<int64_t>(shape.sizes[axis]);
      position += at * static_cast<int64_t>(axis ? shape.strides[axis - 1] / sizeof(T) : 1);
    }
    // Each 128-byte line has its 16-byte chunks permuted by the line's number.
    const int byte = (i / shape.box[0] * pitch_of<T>(shape) + i % shape.box[0]) * sizeof(T);
    const int line = shape.swizzle ? byte / 128 % (shape.swizzle / 16) : 0;
    visit((byte ^ 16 * line) / sizeof(T), inside ? position : -1);
  }
}

// `base` is where the map's base lies, in elements from the allocation.
template <class T>
void check_load(const MapShape& shape, const int (&corner)[4], int base = 0) {
  const int rows = shape.box[1] * shape.box[2] * shape.box[3], count = rows * pitch_of<T>(shape);
  const DeviceVector<T> tensor(tabulate<T>(60000, [](int i) { return i + 1; })), image(count);
  run_block<load_box>(128, kTileBytes + 8,
                      BoxArgs{make_map(tensor.data() + base, shape),
                              {corner[0], corner[1], corner[2], corner[3]},
                              static_cast<int>(count * sizeof(T)),
                              reinterpret_cast<uint32_t*>(image.data()),
                              static_cast<int>((count - rows * shape.box[0]) * sizeof(T))});
  std::vector<T> expected(count, static_cast<T>(kUntouched));
  walk_box<T>(shape, corner, [&](int to, int64_t from) { expected[to] = from < 0 ? 0 : base + from + 1; });
  expect_equal("box with swizzle " + std::to_string(shape.swizzle), image.read(), expected);
}

// [2, 3, 50, 104] in 16 bits, with the two middle dimensions swapped in memory.
MapShape strided(std::array<cuuint32_t, 4> box, int swizzle) {
  return {{104, 50, 3, 2}, {624, 208, 31200}, box, swizzle};
}

TEST(tma_load_swizzles) {
  check_load<uint16_t>(strided({64, 32, 1, 1}, 128), {8, 3, 1, 1});
  check_load<uint16_t>(strided({32, 32, 1, 1}, 64), {8, 3, 1, 1});
  check_load<uint16_t>(strided({16, 32, 1, 1}, 32), {8, 3, 1, 1});
  check_load<uint16_t>(strided({72, 5, 2, 2}, 0), {8, 3, 1, 0});
  check_load<uint32_t>({{52, 50, 3, 2}, {624, 208, 31200}, {32, 16, 2, 1}, 128}, {4, 1, 0, 1});
}

TEST(tma_load_fills_with_zeros) {
  check_load<uint16_t>(strided({64, 128, 1, 1}, 128), {64, 0, 2, 1});
  check_load<uint16_t>(strided({64, 16, 4, 1}, 128), {-8, -3, 0, 0});
  check_load<uint16_t>(strided({64, 16, 1, 1}, 128), {128, 70, 0, 0});
  check_load<uint16_t>({{21, 1, 1, 1}, {48, 48, 48}, {64, 8, 1, 1}, 128}, {0, 0, 0, 0});
}

TEST(tma_load_leaves_the_gaps_between_narrow_rows) {
  for (cuuint32_t columns = 8; columns < 64; columns += 8) {
    check_load<uint16_t>(strided({columns, 128, 1, 1}, 128), {8, 3, 1, 1});
    check_load<uint16_t>(strided({columns, 5, 3, 1}, 128), {8, 47, 0, 1});
  }
}

TEST(tma_load_takes_zero_strides) {
  check_load<uint16_t>({{64, 20, 3, 2}, {128, 0, 0}, {64, 16, 2, 1}, 128}, {0, 8, 1, 1});
}

TEST(tma_load_takes_a_base_before_the_allocation) {
  check_load<uint16_t>({{64, (1 << 20) + 10, 1, 1}, {128, 128, 128}, {64, 16, 1, 1}, 128}, {0, 1 << 20, 0, 0},
                       -(64 << 20));
}

TEST(tma_store_clips) {
  for (int swizzle : {0, 128}) {
    const MapShape shape = strided({64, 64, 2, 1}, swizzle);
    const DeviceVector<uint16_t> tensor(31200), image(tabulate<uint16_t>(8192, [](int i) { return i; }));
    const BoxArgs args{
        make_map(tensor.data(), shape), {64, 7, 2, 0}, kTileBytes, reinterpret_cast<uint32_t*>(image.data())};
    run_block<store_box>(128, kTileBytes, args);
    std::vector<uint16_t> expected(31200, 0xffff);
    walk_box<uint16_t>(shape, args.corner, [&](int from, int64_t to) {
      if (to >= 0) expected[to] = from;
    });
    expect_equal("tensor", tensor.read(), expected);
  }
}

TEST(tma_store_rounds_rows_up_to_16_bytes) {
  const MapShape shape = {{21, 2, 1, 1}, {64, 128, 128}, {64, 2, 1, 1}, 0};
  const DeviceVector<uint16_t> tensor(64), image(tabulate<uint16_t>(128, [](int i) { return i % 64 < 21; }));
  run_block<store_box>(128, 256,
                       BoxArgs{make_map(tensor.data(), shape), {}, 256, reinterpret_cast<uint32_t*>(image.data())});
  expect_each("tensor", tensor, [](int i) { return i % 32 < 21 ? 1 : i % 32 < 24 ? 0 : 0xffff; });
}

struct BulkArgs {
  const float* from;
  float* sums;
};

// Adds 260 numbers to `sums`, and then their doubles, which take their place in shared memory.
__global__ void load_and_add(const __grid_constant__ BulkArgs args) {
  ptx::MBarrier& done = make_barrier(0);
  float* tile = shared<float>(16);
  ptx::mbarrier_arrive_expecting(done, 1040);
  ptx::bulk_load(ptx::shared_address(tile), args.from + 4, 1040, done);
  ptx::mbarrier_wait(done, 0);
  ptx::bulk_reduce_add(args.sums, ptx::shared_address(tile), 1040);
  ptx::bulk_commit();
  ptx::bulk_commit();
  ptx::bulk_wait_read<1>();
  for (int i = 0; i < 260; ++i) tile[i] *= 2;
  ptx::fence_async_shared();
  ptx::bulk_reduce_add(args.sums, ptx::shared_address(tile), 1040);
  ptx::bulk_commit();
  ptx::bulk_wait_read<0>();
}

TEST(bulk_load_and_reduce) {
  const DeviceVector<float> from(tabulate<float>(264, [](int i) { return i; })), sums(std::vector<float>(260, 0.5f));
  run_block<load_and_add>(1, 1056, BulkArgs{from.data(), sums.data()});
  expect_each("sums", sums, [](int i) { return 0.5f + 3 * (i + 4); });
}

// Blocks take turns to add 2^24, 1, -2^24 and 1, which come to 1 in that order, and to 0 or 2 in most others.
__global__ void add_in_turn(const __grid_constant__ BulkArgs args) {
  int* turn = reinterpret_cast<int*>(args.sums + 4);
  float* terms = shared<float>(0);
  ptx::prefetch(args.from + blockIdx.x);
  for (int i = 0; i < 4; ++i) terms[i] = args.from[blockIdx.x];
  ptx::fence_async_shared();
  ptx::acquire_at_least(turn, blockIdx.x);
  ptx::fence_async_global();
  ptx::bulk_reduce_add(args.sums, ptx::shared_address(terms), 16);
  ptx::bulk_commit();
  ptx::bulk_wait<0>();
  ptx::fence_async_global();
  ptx::release(turn, blockIdx.x + 1);
}

TEST(bulk_reductions_keep_their_turns) {
  const DeviceVector<float> from(std::vector<float>{0x1p24f, 1, -0x1p24f, 1}), sums(std::vector<float>(5));
  cuda::launch<add_in_turn>({.blocks = 4, .threads = 1, .shared_bytes = 16}, BulkArgs{from.data(), sums.data()},
                            nullptr);
  const std::vector<float> found = sums.read();
  expect_equal<float>("sums", {found.begin(), found.begin() + 4}, {1, 1, 1, 1});
}

__global__ void write_at_the_constant_address(int* const out) {
  reinterpret_cast<int*>(ptx::unclustered_shared_memory())[threadIdx.x] = threadIdx.x;
  __syncthreads();
  out[threadIdx.x] = shared<int>()[31 - threadIdx.x];
}

TEST(unclustered_shared_memory_is_the_dynamic) {
  const DeviceVector<int> out(32);
  run_block<write_at_the_constant_address>(32, 128, out.data());
  expect_each("numbers", out, [](int i) { return 31 - i; });
}

}  // namespace
}  // namespace sdpa_memeff::check
