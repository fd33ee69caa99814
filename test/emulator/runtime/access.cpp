// Sees the kernels' ordinary loads and stores. They are compiled with -fsanitize=thread, which puts a call before each,
// and linked with this file instead of ThreadSanitizer.
#include "runtime/machine.h"

namespace sdpa_memeff::emulator {
namespace {

// The addresses that matter for the running thread. Most accesses are to its own stack, and cost one comparison.
uintptr_t watched_begin, watched_bytes;

[[gnu::noinline]] void note_watched(Access kind, const void* address, size_t bytes, const void* site) {
  SharedMemory& shared = this_block().shared;
  if (shared.contains(address, bytes)) return note_shared_access(kind, address, bytes, site);
  if (this_thread().awaits_previous_kernel && allocation_at(address)) {
    require_previous_kernel(("an access to global memory in " + function_at(site)).c_str());
  }
}

[[gnu::always_inline]] inline void note(Access kind, const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) - watched_begin >= watched_bytes) [[likely]]
    return;
  note_watched(kind, address, bytes, __builtin_return_address(0));
}

}  // namespace

void watch_accesses() {
  const bool everything = machine.thread && machine.thread->awaits_previous_kernel;
  watched_begin = everything || !machine.thread ? 0 : reinterpret_cast<uintptr_t>(this_block().shared.data());
  watched_bytes = everything ? UINTPTR_MAX : machine.thread ? this_block().shared.size() : 0;
}

void note_shared_access(Access kind, const void* address, uint32_t bytes, const void* site) {
  Block& block = this_block();
  const uint32_t offset = static_cast<const unsigned char*>(address) - block.shared.data();
  if (kind == Access::store) return block.order.store(this_warp(), offset, bytes, site);
  // A bulk load needs an mbarrier, so kernels that have none are spared the bookkeeping.
  if (!block.mbarriers.empty()) block.order.load(this_warp(), offset, bytes, site);
}

void require_previous_kernel(const char* access) {
  if (this_thread().awaits_previous_kernel) fail("wait_for_previous_kernel() must come before %s", access);
}

#define SDPA_HOOKS(bytes)                                                                   \
  extern "C" void __tsan_read##bytes(void* address) { note(Access::load, address, bytes); } \
  extern "C" void __tsan_write##bytes(void* address) { note(Access::store, address, bytes); }
SDPA_HOOKS(1)
SDPA_HOOKS(2)
SDPA_HOOKS(4)
SDPA_HOOKS(8)
SDPA_HOOKS(16)
#undef SDPA_HOOKS

extern "C" void __tsan_read_range(void* address, long bytes) { note(Access::load, address, bytes); }
extern "C" void __tsan_write_range(void* address, long bytes) { note(Access::store, address, bytes); }
extern "C" void __tsan_vptr_update(void*, void*) {}
extern "C" void __tsan_init() {}

}  // namespace sdpa_memeff::emulator
