// cp.async. A copy poisons its destination when it is issued, and lands when its own thread waits for it.
#include "cuda/ptx/async_copy.cuh"

#include "runtime/machine.h"

namespace sdpa_memeff::ptx {

using namespace emulator;

void copy_async_part(uint32_t to, const void* from, int bytes) {
  if (bytes < 0 || bytes > 16) fail("copy_async reads from 0 to 16 bytes");
  if (bytes && reinterpret_cast<uintptr_t>(from) % 16) fail("copy_async's source is not aligned to 16 bytes");
  require_previous_kernel("copy_async");
  unsigned char* destination = this_block().shared.at(to, 16, 16, "copy_async");
  std::memset(destination, kPoison, 16);
  this_thread().copies.push_back({destination, from, bytes, __builtin_return_address(0)});
}

static void land_copies(int least_age) {
  std::erase_if(this_thread().copies, [&](const AsyncCopy& copy) {
    if (copy.age < least_age) return false;
    std::memset(copy.to, 0, 16);
    if (copy.bytes) copy_global(copy.to, copy.from, copy.bytes);
    note_shared_access(Access::store, copy.to, 16, copy.site);
    return true;
  });
}

void wait_for_copies() { land_copies(0); }
void wait_for_earlier_groups() { land_copies(2); }

void end_copy_group() {
  for (AsyncCopy& copy : this_thread().copies) ++copy.age;
}

}  // namespace sdpa_memeff::ptx
