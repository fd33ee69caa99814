// Broken kernels that a GPU may well forgive, and that the emulator must report.
#ifdef SDPA_EMULATED

#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "instructions/tensor_map.cuh"

namespace sdpa_memeff::check {
namespace {

using Body = void (*)();

__global__ void run_body(const Body body) { body(); }

void expect_report(const std::string& words, cuda::Launch shape, Body body) {
  shape.shared_bytes = 16384;
  try {
    cuda::launch<run_body>(shape, body, nullptr);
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

TEST(fault_block_ends_early) {
  expect_report("was reading its shared memory", 1, [] { ptx::bulk_reduce_add(global_memory, tile(), 16); });
  expect_report("never called wait_for_previous_kernel", {.blocks = 1, .threads = 1, .starts_early = true}, [] {});
}

}  // namespace
}  // namespace sdpa_memeff::check

#endif
