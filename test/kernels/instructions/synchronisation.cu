// Tests of cuda/ptx/{barrier,global}.cuh.
#include <algorithm>

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/global.cuh"
#include "instructions/harness.cuh"

namespace sdpa_memeff::check {
namespace {

constexpr int kRounds = 9;

// Warp 0 hands numbers to warp 1 through one slot. Warp 2 takes no part.
__global__ void hand_over_by_named_barriers(int* const out) {
  constexpr int kFull = 1, kEmpty = 15;
  const int lane = threadIdx.x % 32;
  for (int round = 0; round < kRounds && threadIdx.x < 64; ++round) {
    if (threadIdx.x < 32) {
      shared<int>()[31 - lane] = 32 * round + 31 - lane;
      ptx::named_barrier_arrive(kFull, 64);
      ptx::named_barrier_sync(kEmpty, 64);
    } else {
      ptx::named_barrier_sync(kFull, 64);
      out[32 * round + lane] = shared<int>()[lane];
      ptx::named_barrier_arrive(kEmpty, 64);
    }
  }
}

TEST(named_barriers_hand_over) {
  const DeviceVector<int> out(32 * kRounds);
  run_block<hand_over_by_named_barriers>(96, 128, out.data());
  expect_each("numbers", out, [](int i) { return i; });
}

// One thread hands numbers to two warpgroups through a ring of two slots, after giving them its registers.
__global__ void __launch_bounds__(384, 1) hand_over_by_mbarriers(int* const out) {
  ptx::MBarrier *full = shared<ptx::MBarrier>(), *empty = full + 2;
  int* slots = shared<int>(32);
  if (threadIdx.x < 4) ptx::mbarrier_init(full[threadIdx.x], threadIdx.x < 2 ? 1 : 256);
  __syncthreads();
  if (threadIdx.x < 128) {
    ptx::shrink_registers<24>();
    for (int round = 0; round < kRounds && threadIdx.x == 0; ++round) {
      ptx::mbarrier_wait(empty[round % 2], (round / 2 + 1) % 2);
      slots[round % 2] = 256 * round;
      ptx::mbarrier_arrive(full[round % 2]);
    }
  } else {
    ptx::grow_registers<240>();
    for (int round = 0; round < kRounds; ++round) {
      ptx::mbarrier_wait(full[round % 2], round / 2 % 2);
      out[256 * round + threadIdx.x - 128] = slots[round % 2] + threadIdx.x - 128;
      ptx::mbarrier_arrive(empty[round % 2]);
    }
  }
}

TEST(mbarriers_and_registers_hand_over) {
  const DeviceVector<int> out(256 * kRounds);
  run_block<hand_over_by_mbarriers>(384, 40, out.data());
  expect_each("numbers", out, [](int i) { return i; });
}

__global__ void count_elections(int* const counts) {
  for (int round = 0; round < kRounds; ++round) {
    if (ptx::elect_one()) ++counts[threadIdx.x];
  }
}

TEST(elect_one_picks_the_same_lane_of_each_warp) {
  const DeviceVector<int> counts(std::vector<int>(64));
  run_block<count_elections>(64, 0, counts.data());
  std::vector<int> sorted = counts.read();
  for (int first : {0, 32}) std::sort(sorted.begin() + first, sorted.begin() + first + 32);
  expect_equal("sorted counts", sorted, tabulate<int>(64, [](int i) { return i % 32 == 31 ? kRounds : 0; }));
}

// Three blocks take turns to append a digit. state[0] is the turn.
__global__ void take_turns(int* const state) {
  for (int turn = blockIdx.x; turn < kRounds; turn += gridDim.x) {
    ptx::acquire_at_least(state, turn);
    state[1] = 10 * state[1] + turn + 1;
    ptx::release(state, turn + 1);
  }
}

TEST(acquire_and_release_order_blocks) {
  const DeviceVector<int> state(std::vector<int>{0, 0});
  cuda::launch<take_turns>({.blocks = 3, .threads = 1}, state.data(), nullptr);
  expect_equal<int>("state", state.read(), {kRounds, 123456789});
}

// Each block leaves a number and counts itself in state[0]. The last block adds up those of the others.
__global__ void gather(int* const state) {
  const int others = gridDim.x - 1;
  if (static_cast<int>(blockIdx.x) < others) {
    state[1 + blockIdx.x] = 10 << blockIdx.x;
    return ptx::release_adding(state, 2);
  }
  ptx::acquire_at_least(state, 2 * others - 1);
  for (int other = 0; other < others; ++other) state[1 + others] += state[1 + other];
}

TEST(releases_add_up) {
  const DeviceVector<int> state(std::vector<int>(5));
  cuda::launch<gather>({.blocks = 4, .threads = 1}, state.data(), nullptr);
  expect_equal<int>("state", state.read(), {6, 10, 20, 40, 70});
}

// The same without a wait: whichever block is the last to count itself adds up.
__global__ void gather_last(int* const state) {
  state[2 + blockIdx.x] = 10 << blockIdx.x;
  if (ptx::take_ticket(state) != static_cast<int>(gridDim.x) - 1) return;
  for (unsigned block = 0; block < gridDim.x; ++block) state[1] += state[2 + block];
}

TEST(the_last_ticket_sees_all_blocks) {
  const DeviceVector<int> state(std::vector<int>(5));
  cuda::launch<gather_last>({.blocks = 3, .threads = 1}, state.data(), nullptr);
  expect_equal<int>("state", state.read(), {3, 70, 10, 20, 40});
}

__global__ void add_vectors(float* const sums) {
  ptx::let_next_kernel_start();
  ptx::reduce_add(sums, 1, 2, 3, 4);
  ptx::reduce_add(sums, 0, 0, 10, 0);
  ptx::reduce_add(sums + 3, 20);
}

__global__ void negate(float* const values) {
  ptx::wait_for_previous_kernel();
  values[threadIdx.x] = -values[threadIdx.x];
}

TEST(reductions_end_before_an_early_kernel_reads) {
  const DeviceVector<float> sums(std::vector<float>(4));
  cuda::launch<add_vectors>({.blocks = 50, .threads = 200}, sums.data(), nullptr);
  cuda::launch<negate>({.blocks = 1, .threads = 4, .starts_early = true}, sums.data(), nullptr);
  expect_equal<float>("sums", sums.read(), {-1e4f, -2e4f, -13e4f, -24e4f});
}

}  // namespace
}  // namespace sdpa_memeff::check
