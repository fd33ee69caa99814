// Broken kernels that a GPU may well forgive, and that the emulator must report.
#ifdef SDPA_EMULATED

#include <set>

#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "instructions/tensor_map.cuh"

namespace sdpa_memeff::check {
namespace {

using Body = void (*)();

__global__ void run_body(const Body body) { body(); }

void run(cuda::Launch shape, Body body) {
  shape.shared_bytes = 16384;
  cuda::launch<run_body>(shape, body, nullptr);
}

void expect_report(const std::string& words, cuda::Launch shape, Body body) {
  try {
    run(shape, body);
  } catch (const std::runtime_error& error) {
    if (std::string(error.what()).find(words) != std::string::npos) return;
    throw;
  }
  throw std::runtime_error("no report says: " + words);
}

void expect_report(const std::string& words, int threads, Body body) { expect_report(words, {1, threads}, body); }

alignas(16) float global_memory[4] = {1, 2, 3, 4};

uint32_t tile() { return ptx::shared_address(shared<char>()); }

void start_product(float (&d)[8]) {
  const uint64_t descriptor = tile() >> 4 | uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62;
  ptx::wgmma_fence();
  ptx::wgmma<DType::f16, ptx::Major::k, ptx::Major::k>(d, descriptor, descriptor, false);
  ptx::wgmma_commit();
}

TEST(fault_deadlock_names_the_warps) {
  expect_report("threads 32-63 (warps 1-1) wait at barrier 3, where 32 of 64", 64, [] {
    if (threadIdx.x >= 32) ptx::named_barrier_sync(3, 64);
  });
  expect_report("mbarrier at shared offset 64, which lacks 0 of 1 arrivals and 16 bytes", 1, [] {
    ptx::MBarrier& barrier = make_barrier(64);
    ptx::mbarrier_arrive_expecting(barrier, 32);
    ptx::bulk_load(tile(), global_memory, 16, barrier);
    ptx::mbarrier_wait(barrier, 0);
  });
  expect_report("wait for a global flag", {4, 1}, [] {
    static int flag;
    blockIdx.x == 3 ? ptx::release(&flag, 1) : ptx::acquire_at_least(&flag, 1);
  });
}

TEST(fault_too_many_registers) {
  expect_report("wait for 240 registers", 384,
                [] { threadIdx.x < 128 ? ptx::shrink_registers<32>() : ptx::grow_registers<240>(); });
}

TEST(fault_barrier_counts_differ) {
  expect_report("barrier 1 is in use", 96, [] { ptx::named_barrier_sync(1, threadIdx.x < 32 ? 64 : 96); });
}

TEST(fault_results_are_late) {
  expect_report("trap", 128, [] {
    float d[8] = {};
    start_product(d);
    ptx::wgmma_wait<1>();
    if (d[0] == 0) __trap();
  });
  expect_report("trap", 1, [] {
    ptx::copy_async(tile(), global_memory, true);
    __syncthreads();
    if (isnan(*shared<float>())) __trap();
  });
  expect_report("trap", 1, [] {
    ptx::bulk_load(tile(), global_memory, 16, make_barrier(64));
    __syncthreads();
    if (isnan(*shared<float>())) __trap();
  });
}

TEST(fault_operand_overwritten_in_flight) {
  expect_report("changed between the issue of a wgmma", 128, [] {
    float d[8];
    start_product(d);
    __syncthreads();
    *shared<float>() = 1;
    ptx::wgmma_wait<0>();
  });
  expect_report("changed between the issue of a bulk store", 1, [] {
    ptx::bulk_reduce_add(global_memory, tile(), 16);
    ptx::bulk_commit();
    *shared<float>() = 1;
    ptx::bulk_wait_read<0>();
  });
}

TEST(fault_missing_proxy_fence) {
  expect_report("no fence_async_shared()", 128, [] {
    float d[8];
    *shared<float>() = 1;
    __syncthreads();
    start_product(d);
  });
}

TEST(fault_proxy_fence_that_no_barrier_orders) {
  expect_report("between it and warp 1's store", 64, [] {
    if (threadIdx.x == 32) *shared<float>() = 1;
    if (threadIdx.x == 0) ptx::fence_async_shared();
    __syncthreads();
    if (threadIdx.x == 0) ptx::bulk_reduce_add(global_memory, tile(), 16);
  });
}

enum class Fence { none, before_load, after_load, in_refiller };

// Warp 1 reads a buffer, and warp 0 then has TMA refill it.
template <Fence kFence>
void read_and_refill() {
  ptx::MBarrier& done = make_barrier(64);
  if (threadIdx.x >= 32) {
    if (kFence == Fence::before_load) ptx::fence_async_shared();
    global_memory[0] = *shared<float>();
    if (kFence == Fence::after_load) ptx::fence_async_shared();
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (kFence == Fence::in_refiller) ptx::fence_async_shared();
  ptx::mbarrier_arrive_expecting(done, 16);
  ptx::bulk_load(tile(), global_memory, 16, done);
  ptx::mbarrier_wait(done, 0);
}

TEST(fault_refill_overtakes_a_load) {
  const std::string words = "which warp 1 released with no fence_async_shared() after its load";
  expect_report(words, 64, read_and_refill<Fence::none>);
  expect_report(words, 64, read_and_refill<Fence::before_load>);
  expect_report(words, 64, read_and_refill<Fence::in_refiller>);
  run({1, 64}, read_and_refill<Fence::after_load>);
}

CUtensorMap box_map;

template <int kColumn, int kRow>
void load_box() {
  ptx::MBarrier& done = make_barrier(8192);
  ptx::mbarrier_arrive_expecting(done, 1024);
  ptx::tma_load(tile(), box_map, kColumn, kRow, 0, 0, done);
  ptx::mbarrier_wait(done, 0);
}

TEST(fault_empty_box_touches_the_base) {
  const DeviceVector<uint16_t> tensor(1010 * 64);
  const MapShape shape = {{64, 1010, 1, 1}, {128, 128, 128}, {64, 8, 1, 1}, 128};
  const CUtensorMap packed = make_map(tensor.data() - 1000 * 64, shape), dense = make_map(tensor.data(), shape);
  box_map = packed;
  expect_report("box at {64, 1000, 0, 0} lies wholly outside", 1, load_box<64, 1000>);
  expect_report("box at {0, 1010, 0, 0} lies wholly outside", 1, load_box<0, 1010>);
  run({1, 1}, load_box<56, 1009>);
  box_map = dense;
  run({1, 1}, load_box<64, 1010>);
}

// Every thread that touches global memory must have waited, whatever other blocks and warps have done.
TEST(fault_access_before_the_previous_kernel_ends) {
  const DeviceVector<float> vector(2);
  static float* values;
  values = vector.data();
  const cuda::Launch shape = {.blocks = 2, .threads = 64, .starts_early = true};
  const std::string words = "wait_for_previous_kernel() must come before an access to global memory";
  expect_report(words, shape, [] {
    *shared<float>() = values[0];
    ptx::wait_for_previous_kernel();
  });
  expect_report(words, shape, [] {
    if (blockIdx.x == 0) ptx::wait_for_previous_kernel();
    values[blockIdx.x] = 1;
  });
  expect_report(words, shape, [] {
    if (threadIdx.x < 32) ptx::wait_for_previous_kernel();
    values[blockIdx.x] = 1;
  });
  run(shape, [] {
    ptx::wait_for_previous_kernel();
    values[blockIdx.x] = 1;
  });
}

// Two blocks draw two tickets each. A missing wait between blocks shows only if they can do so in any order.
TEST(blocks_interleave_in_every_order) {
  static int next, owners;
  std::set<int> orders;
  for (int schedule = 199; schedule >= 0; --schedule) {  // Ends with the default.
    emulator::configure(90, 3, schedule);
    next = owners = 0;
    run({2, 1}, [] {
      for (int draw = 0; draw < 2; ++draw) {
        const int ticket = atomicAdd(&next, 1);
        owners |= blockIdx.x << ticket;
      }
    });
    orders.insert(owners);
  }
  expect_equal<int>("block 1's tickets", {orders.begin(), orders.end()},
                    {0b0011, 0b0101, 0b0110, 0b1001, 0b1010, 0b1100});
}

TEST(fault_block_ends_early) {
  expect_report("was reading its shared memory", 1, [] { ptx::bulk_reduce_add(global_memory, tile(), 16); });
  expect_report("never called wait_for_previous_kernel", {.blocks = 1, .threads = 1, .starts_early = true}, [] {});
}

}  // namespace
}  // namespace sdpa_memeff::check

#endif
