// cp.async. A copy poisons its destination when it is issued, and lands when its own thread waits for it.
#include "cuda/ptx/async_copy.cuh"

#include "runtime/machine.h"

namespace sdpa_memeff::ptx {

using namespace emulator;

void copy_async(uint32_t to, const void* from, bool exists) {
  if (exists && reinterpret_cast<uintptr_t>(from) % 16) fail("copy_async's source is not aligned to 16 bytes");
  require_previous_kernel("copy_async");
  unsigned char* destination = this_block().shared.at(to, 16, 16, "copy_async");
  std::memset(destination, kPoison, 16);
  this_thread().copies.push_back({destination, exists ? from : nullptr, __builtin_return_address(0)});
}

static void land_copies(int least_age) {
  constexpr Chunk kZeros{};
  std::erase_if(this_thread().copies, [&](const AsyncCopy& copy) {
    if (copy.age < least_age) return false;
    copy_global(copy.to, copy.from ? copy.from : &kZeros, 16);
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
