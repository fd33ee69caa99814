// __syncthreads, named barriers, mbarriers and the register pool.
#include "cuda/ptx/barrier.cuh"

#include <algorithm>
#include <bit>

#include "runtime/machine.h"

namespace sdpa_memeff::emulator {
namespace {

// Fills an initialised mbarrier, whose real state is in Block::mbarriers, so that a store over it shows.
constexpr uint64_t kMBarrierMark = 0xffba7ffe'ffba7ffe;
constexpr int kMBarrierLimit = (1 << 20) - 1;  // Of arrivals, and of bytes.

// `last` is the thread whose arrival this is, if it waits too.
bool try_complete(NamedBarrier& barrier, const Thread* last) {
  if (barrier.arrived < (barrier.expected ? barrier.expected : this_block().alive)) return false;
  barrier.arrived = 0;
  barrier.last_any = barrier.any;
  barrier.any = false;
  uint32_t warps = last ? 1u << last->index / 32 : 0;
  for (const Thread* waiter : barrier.waiters) warps |= 1u << waiter->index / 32;
  for (; warps; warps &= warps - 1) this_block().order.acquire(std::countr_zero(warps), barrier.clock);
  barrier.clock = {};
  wake_all(barrier.waiters);
  return true;
}

bool arrive(int id, int expected, bool wait, bool predicate = false) {
  if (id < 0 || id >= 16) fail("there is no barrier %d", id);
  if (expected % 32 || expected > static_cast<int>(blockDim.x)) {
    fail("barrier %d expects %d threads, which is not a number of this block's warps", id, expected);
  }
  NamedBarrier& barrier = this_block().named_barriers[id];
  if (barrier.arrived && barrier.expected != expected) {
    fail("barrier %d is in use for %d threads, and now for %d (0 is __syncthreads)", id, barrier.expected, expected);
  }
  barrier.expected = expected;
  barrier.any |= predicate;
  ++barrier.arrived;
  this_block().order.arrive(this_warp(), barrier.clock);
  if (!try_complete(barrier, wait ? &this_thread() : nullptr) && wait)
    suspend(barrier.waiters, Wait::named_barrier, id);
  return barrier.last_any;
}

MBarrierState& state_of(const ptx::MBarrier& barrier) {
  const uint32_t address = ptx::shared_address(&barrier);
  if (barrier.state != kMBarrierMark) {
    fail("the mbarrier at shared offset %u is uninitialised or overwritten", address - SharedMemory::kBase);
  }
  return this_block().mbarriers.at(address);
}

void try_complete(MBarrierState& barrier) {
  if (barrier.missing_arrivals || barrier.missing_bytes) return;
  ++barrier.phase;
  barrier.completed = barrier.arrived;
  barrier.missing_arrivals = barrier.arrivals;
  wake_all(barrier.waiters);
}

}  // namespace

void finish_syncthreads() {
  NamedBarrier& barrier = this_block().named_barriers[0];
  if (barrier.arrived) try_complete(barrier, nullptr);
}

bool land_awaited_loads() {
  Block& block = this_block();
  const auto awaited = [&](const BulkLoad& load) { return !block.mbarriers.at(load.barrier).waiters.empty(); };
  const auto load = std::find_if(block.loads.begin(), block.loads.end(), awaited);
  if (load == block.loads.end()) return false;
  load->land();
  MBarrierState& barrier = block.mbarriers.at(load->barrier);
  barrier.missing_bytes -= load->bytes;
  block.loads.erase(load);
  try_complete(barrier);
  return true;
}

}  // namespace sdpa_memeff::emulator

void __syncthreads() { sdpa_memeff::emulator::arrive(0, 0, true); }
int __syncthreads_or(int predicate) { return sdpa_memeff::emulator::arrive(0, 0, true, predicate); }

namespace sdpa_memeff::ptx {

using namespace emulator;

void named_barrier_sync(int id, int threads) {
  __syncwarp();
  arrive(id, threads, true);
}

void named_barrier_arrive(int id, int threads) {
  __syncwarp();
  arrive(id, threads, false);
}

void mbarrier_init(MBarrier& barrier, int arrivals) {
  const uint32_t address = shared_address(&barrier);
  this_block().shared.at(address, 8, 8, "mbarrier_init");
  if (arrivals < 1 || arrivals > kMBarrierLimit) fail("an mbarrier cannot count %d arrivals", arrivals);
  barrier.state = kMBarrierMark;
  this_block().mbarriers[address] = {.arrivals = arrivals, .missing_arrivals = arrivals};
}

void mbarrier_arrive(MBarrier& barrier) {
  MBarrierState& state = state_of(barrier);
  if (state.missing_arrivals == 0) {
    fail("an arrival too many in phase %u of the mbarrier at shared offset %u, which still lacks %ld bytes",
         state.phase, shared_address(&barrier) - SharedMemory::kBase, state.missing_bytes);
  }
  --state.missing_arrivals;
  this_block().order.arrive(this_warp(), state.arrived);
  try_complete(state);
}

void mbarrier_arrive_expecting(MBarrier& barrier, uint32_t bytes) {
  require_capability(90, "mbarrier.arrive.expect_tx");
  if ((state_of(barrier).missing_bytes += bytes) > kMBarrierLimit) fail("an mbarrier cannot count so many bytes");
  mbarrier_arrive(barrier);
}

void mbarrier_wait(MBarrier& barrier, uint32_t parity) {
  require_capability(90, "mbarrier.try_wait");
  if (parity > 1) fail("a parity is 0 or 1, not %u", parity);
  MBarrierState& state = state_of(barrier);
  while (state.phase % 2 == parity) suspend(state.waiters, Wait::mbarrier, shared_address(&barrier), parity);
  this_block().order.acquire(this_warp(), state.completed);
}

void set_registers(int registers) {
  require_capability(90, "setmaxnreg");
  if (registers < 24 || registers > 256 || registers % 8) fail("setmaxnreg cannot ask for %d registers", registers);
  Block& block = this_block();
  Warp& warp = *this_thread().warp;
  __syncwarp();
  while (32 * (registers - warp.registers) > block.spare_registers) {
    suspend(block.register_waiters, Wait::registers, 0, registers);
  }
  block.spare_registers -= 32 * (registers - warp.registers);  // Nothing, for all lanes but the first.
  warp.registers = registers;
  wake_all(block.register_waiters);
}

}  // namespace sdpa_memeff::ptx
