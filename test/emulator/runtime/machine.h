// The state of a running kernel, and the scheduler's services to the instructions.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "cuda/context.h"
#include "cuda/ptx/wgmma.cuh"
#include "runtime/fiber.h"
#include "runtime/proxy_order.h"
#include "runtime/shared_memory.h"

namespace sdpa_memeff::emulator {

// Asynchronous operations that one commit closed share a group number.
template <class Operation>
struct Groups {
  struct Entry {
    int group;
    Operation operation;
  };
  std::vector<Entry> entries;
  int committed = 0;

  void add(Operation operation) { entries.push_back({committed, std::move(operation)}); }

  // Hands all but the latest `pending` committed groups to `finish`, oldest first, and forgets them.
  void retire(int pending, const auto& finish) {
    auto entry = entries.begin();
    for (; entry != entries.end() && entry->group < committed - pending; ++entry) finish(entry->operation);
    entries.erase(entries.begin(), entry);
  }
};

struct AsyncCopy {
  unsigned char* to;
  const void* from;
  int bytes;  // Zeros make up 16.
  const void* site;
  int age = 0;  // How many groups have ended since it was issued.
};

struct BulkStore {
  Snapshot source;
  std::function<void(const std::vector<Chunk>&)> write;
};

// What a thread that cannot run is waiting for.
struct Wait {
  enum Kind { nothing, warp, named_barrier, mbarrier, wgmma, registers, global_flag, exited } kind = nothing;
  int which = 0;  // A barrier's id or address.
  int value = 0;  // The parity, or the flag's value.

  bool operator==(const Wait&) const = default;
};

// Runs once for a warp, on the operands of the lanes that take part. The other lanes' are null.
using Collective = void (*)(void* const (&operands)[32]);

struct Warp {
  unsigned alive = 0;
  unsigned ready = 0;
  int registers = 0;  // For each thread.

  // The lanes that wait in a collective, and what each has brought.
  unsigned gathered = 0;
  unsigned masks[32];
  Collective collectives[32];
  void* operands[32];
};

struct Thread {
  unsigned index;
  unsigned lane;
  Warp* warp;
  Fiber fiber;
  Wait wait;

  bool awaits_previous_kernel;
  const int* flag;
  std::vector<AsyncCopy> copies;
  Groups<Snapshot> unread_stores;
  Groups<BulkStore> unwritten_stores;
  int products_issued = 0;
  int product_groups = 0;
  bool products_fenced = false;
};

using Waiters = std::vector<Thread*>;

struct NamedBarrier {
  int expected = 0;  // Zero for __syncthreads, which expects every thread that has not exited.
  int arrived = 0;
  bool any = false;  // Whether a predicate was true, in this phase and in the last one.
  bool last_any = false;
  Clock clock;  // Of this phase's arrivals.
  Waiters waiters;
};

struct MBarrierState {
  int arrivals;
  int missing_arrivals;
  int64_t missing_bytes = 0;
  uint32_t phase = 0;
  Clock arrived, completed;  // Of all arrivals, and of those in completed phases.
  Waiters waiters;
};

struct BulkLoad {
  uint32_t barrier;
  uint32_t bytes;
  std::function<void()> land;
};

struct Product {
  ptx::WgmmaForm form;
  int group;
  int threads_issued = 0;
  Snapshot a, b;
  float* accumulators[128];
  uint32_t fragments[128][4];
};

struct Warpgroup {
  std::deque<Product> products;  // In flight, oldest first.
  int products_finished = 0;
  Waiters waiters;
};

struct Block {
  Block(unsigned index, int threads, uint32_t shared_bytes, bool starts_early);

  unsigned index;
  int alive;
  SharedMemory shared;
  ProxyOrder order;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<Warpgroup> warpgroups;
  std::array<NamedBarrier, 16> named_barriers;
  std::map<uint32_t, MBarrierState> mbarriers;
  std::vector<BulkLoad> loads;  // In flight, oldest first.
  int spare_registers = 0;
  Waiters register_waiters;
  bool stalled = false;  // Until another block makes progress.
  bool held = false;     // Until no other block can run.
};

struct Machine {
  Device device{.compute_capability = 90, .multiprocessors = 3, .shared_memory = 227 * 1024};
  unsigned schedule = 0;
  Block* block = nullptr;
  Thread* thread = nullptr;  // Null while the scheduler runs.
};

extern Machine machine;
inline Block& this_block() { return *machine.block; }
inline Thread& this_thread() { return *machine.thread; }
inline int this_warp() { return machine.thread->index / 32; }

// The runtime is not instrumented, but AddressSanitizer checks a memcpy that stays a call.
inline void* (*volatile const copy_global)(void*, const void*, size_t) = std::memcpy;

// scheduler.cpp
std::string run_grid(const Kernel& kernel, int blocks, int threads, int shared_bytes,
                     bool starts_early);  // The failure.
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);
void require_capability(int lowest, const char* instruction);
void suspend(Wait::Kind kind, int which = 0, int value = 0);
void suspend(Waiters& waiters, Wait::Kind kind, int which = 0, int value = 0);
void wake(Thread& thread);
void wake_all(Waiters& waiters);

// access.cpp
enum class Access { load, store };
void watch_accesses();  // Whenever the running thread changes, or has waited for the previous kernel.
void note_shared_access(Access kind, const void* address, uint32_t bytes, const void* site);
void require_previous_kernel(const char* access);

// host_api.cpp
const void* allocation_at(const void* address);  // The start of the device allocation that holds it, or null.

// report.cpp
std::string function_at(const void* code);
[[gnu::format(printf, 1, 2)]] std::string format(const char* format, ...);
std::string describe_waits(const Block& block);

// warp.cpp
void run_collective(unsigned mask, Collective collective, void* operands);
void finish_collectives(Warp& warp);  // After a lane's exit.

// barrier.cpp
void finish_syncthreads();  // After a thread's exit.
bool land_awaited_loads();  // The bytes of one mbarrier that a thread waits on. False if there is none.

// tma.cpp
void finish_bulk_stores(Thread& thread, std::vector<BulkStore>& unwritten);

// tensor_core.cpp. D[rows, n] += A[rows, 16] B[16, n], all row-major. With fp32, which stands for TF32, the depth is 8.
void multiply_accumulate(DType type, float* d, const void* a, const void* b, int rows, int n);

}  // namespace sdpa_memeff::emulator
