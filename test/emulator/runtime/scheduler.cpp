// Runs a grid, in the order most likely to show a missing wait.
//
// A warp runs until none of its lanes can, and the next one is drawn at random. Bulk loads land only when no warp can
// run. Blocks start in index order, and the resident ones take turns at random too, in bursts of very uneven length, so
// that any of them can overtake another. A burst also ends wherever a block signals to the others, and the block is
// then sometimes held back until none of them can go on.
#include <algorithm>
#include <bit>
#include <cstdarg>
#include <cstdio>
#include <list>
#include <random>
#include <utility>

#include "runtime/machine.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace sdpa_memeff::emulator {

Machine machine;

namespace {

// More blocks are started, up to one for each multiprocessor, only while all of these wait. Each costs its stacks.
constexpr int kUsualResidents = 4;
constexpr int kBurstLengths = 12;  // Powers of two, in turns of a warp. A tile of scores takes about a hundred.
constexpr int kSignalsPerHold = 4;

struct Failure {
  std::string report;
};

Fiber scheduler;
const Kernel* running_kernel;
std::string thread_failure;
std::minstd_rand turns;
int burst_left;

void enter(Fiber& from, Thread& thread) {
  machine.thread = &thread;
  threadIdx.x = thread.index;
  watch_accesses();
  from.switch_to(thread.fiber);
}

void return_to_scheduler() {
  Thread& thread = this_thread();
  machine.thread = nullptr;
  watch_accesses();
  thread.fiber.switch_to(scheduler);
}

void thread_main() {
  running_kernel->call(*running_kernel);
  Warp& warp = *this_thread().warp;
  warp.alive &= ~(1u << this_thread().lane);
  --this_block().alive;
  finish_collectives(warp);
  finish_syncthreads();
  suspend(Wait::exited);
}

bool run_some_warp(Block& block) {
  const int warps = block.warps.size(), first = turns() % warps;
  for (int i = 0; i < warps; ++i) {
    const int warp = (first + i) % warps;
    if (!block.warps[warp].ready) continue;
    enter(scheduler, block.threads[32 * warp + std::countr_zero(block.warps[warp].ready)]);
    if (!thread_failure.empty()) throw Failure{std::exchange(thread_failure, {})};
    return true;
  }
  return false;
}

bool wake_flag_waiters(Block& block) {
  bool woken = false;
  for (Thread& thread : block.threads) {
    if (thread.wait.kind != Wait::global_flag || *thread.flag < thread.wait.value) continue;
    wake(thread);
    woken = true;
  }
  return woken;
}

// Runs one burst. Returns whether anything happened.
bool advance(Block& block) {
  machine.block = &block;
  blockIdx.x = block.index;
  block.held = false;
  bool progress = false;
  for (burst_left = 1 << turns() % kBurstLengths; burst_left > 0 && block.alive; --burst_left) {
    if (!run_some_warp(block) && !land_awaited_loads() && !wake_flag_waiters(block)) break;
    progress = true;
  }
  return progress;
}

void retire(Block& block, std::vector<BulkStore>& unwritten) {
  if (block.shared.overrun()) fail("a store went past the end of shared memory");
  if (!block.loads.empty()) fail("the block ended with a bulk load in flight");
  for (const Warpgroup& warpgroup : block.warpgroups) {
    if (!warpgroup.products.empty()) fail("the block ended with a wgmma in flight");
  }
  for (Thread& thread : block.threads) finish_bulk_stores(thread, unwritten);
}

// Draws one of the blocks that may be able to run, or none, which stands for the next block to start.
Block* draw_block(std::list<Block>& resident, bool more_to_start) {
  const bool can_start = more_to_start && std::ssize(resident) < machine.device.multiprocessors;
  std::vector<Block*> choices, held;
  for (Block& block : resident) {
    if (!block.stalled) (block.held ? held : choices).push_back(&block);
  }
  if (can_start && resident.size() < kUsualResidents) choices.push_back(nullptr);
  if (choices.empty()) choices = held;
  if (!choices.empty()) return choices[turns() % choices.size()];
  if (can_start) return nullptr;
  std::string report = "deadlock";
  for (const Block& block : resident) report += describe_waits(block);
  throw Failure{report};
}

void run_blocks(int blocks, int threads, int shared_bytes, bool starts_early) {
  std::list<Block> resident;
  std::vector<BulkStore> unwritten;
  bool order_kept = false;  // Or the kernel after this one could overtake the one before.
  for (int next = 0; next < blocks || !resident.empty();) {
    Block* block = draw_block(resident, next < blocks);
    if (!block) {
      resident.emplace_back(next++, threads, shared_bytes, starts_early);
      continue;
    }
    if (!advance(*block)) {
      block->stalled = true;
      continue;
    }
    for (Block& other : resident) other.stalled = false;
    if (block->alive) continue;
    retire(*block, unwritten);
    order_kept |= !std::ranges::all_of(block->threads, &Thread::awaits_previous_kernel);
    resident.remove_if([&](const Block& other) { return &other == block; });
  }
  if (!order_kept) throw Failure{"a kernel that starts early never called wait_for_previous_kernel()"};
  for (const BulkStore& store : unwritten) store.write(store.source.chunks);
}

}  // namespace

Block::Block(unsigned index, int thread_count, uint32_t shared_bytes, bool starts_early)
    : index(index),
      alive(thread_count),
      shared(shared_bytes, index),
      order(ceil_div(thread_count, 32), shared_bytes),
      threads(thread_count),
      warps(ceil_div(thread_count, 32)),
      warpgroups(thread_count / 128) {
  for (int i = 0; i < thread_count; ++i) {
    Warp& warp = warps[i / 32];
    threads[i].index = i;
    threads[i].lane = i % 32;
    threads[i].warp = &warp;
    threads[i].awaits_previous_kernel = starts_early;
    threads[i].fiber.start(thread_main);
    warp.ready = warp.alive |= 1u << i % 32;
    warp.registers = std::min(65536 / thread_count / 8 * 8, 256);  // The most that ptxas can give it.
  }
}

std::string run_grid(const Kernel& kernel, int blocks, int threads, int shared_bytes, bool starts_early) {
  running_kernel = &kernel;
  gridDim = dim3(blocks);
  blockDim = dim3(threads);
  threadIdx = blockIdx = dim3(0, 0, 0);
  turns.seed(machine.schedule + 1);
  try {
    run_blocks(blocks, threads, shared_bytes, starts_early);
  } catch (const Failure& failure) {
    return failure.report;
  }
  return {};
}

void fail(const char* format_string, ...) {
  char message[900];
  va_list arguments;
  va_start(arguments, format_string);
  vsnprintf(message, sizeof message, format_string, arguments);
  va_end(arguments);
  if (!machine.thread) throw Failure{format("block %u: %s", blockIdx.x, message)};
  thread_failure = format("block %u, thread %u: %s", blockIdx.x, threadIdx.x, message);
  return_to_scheduler();
  __builtin_unreachable();
}

void require_capability(int lowest, const char* instruction) {
  const int capability = machine.device.compute_capability;
  if (capability < lowest) fail("%s does not exist on sm%d", instruction, capability);
}

void suspend(Wait::Kind kind, int which, int value) {
  Thread& thread = this_thread();
  thread.wait = {kind, which, value};
  const unsigned ready = thread.warp->ready &= ~(1u << thread.lane);
  if (!ready) return return_to_scheduler();
  const unsigned next_lane = (thread.lane + std::countr_zero(std::rotr(ready, thread.lane))) % 32;
  enter(thread.fiber, (&thread - thread.lane)[next_lane]);
}

void suspend(Waiters& waiters, Wait::Kind kind, int which, int value) {
  waiters.push_back(&this_thread());
  suspend(kind, which, value);
}

void yield_to_other_blocks() {
  if (gridDim.x == 1) return;
  burst_left = 0;
  this_block().held = turns() % kSignalsPerHold == 0;
  return_to_scheduler();
}

void wake(Thread& thread) {
  thread.wait = {};
  thread.warp->ready |= 1u << thread.lane;
}

void wake_all(Waiters& waiters) {
  for (Thread* thread : waiters) wake(*thread);
  waiters.clear();
}

}  // namespace sdpa_memeff::emulator

void __trap() { sdpa_memeff::emulator::fail("trap"); }
