#include "runtime/shared_memory.h"

#include <algorithm>
#include <cstring>

#include "cuda/ptx/barrier.cuh"
#include "runtime/machine.h"

extern "C" [[gnu::weak]] void __asan_init();

namespace sdpa_memeff::emulator {
namespace {

// AddressSanitizer has its own red zone, and reports the very access.
uint32_t margin() { return __asan_init ? 0 : 4096; }

}  // namespace

SharedMemory::SharedMemory(uint32_t bytes, unsigned block_index) : bytes_(bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 1024, bytes + margin())) throw std::bad_alloc();
  memory_.reset(static_cast<unsigned char*>(memory));
  std::memset(data(), block_index % 2 ? 0x3c : kPoison, bytes);
  std::memset(data() + bytes, kPoison, margin());
}

bool SharedMemory::contains(const void* pointer, size_t bytes) const {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(memory_.get());
  return offset < bytes_ && bytes <= bytes_ - offset;
}

uint32_t SharedMemory::address_of(const void* pointer) const {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(memory_.get());
  if (offset > bytes_) fail("shared_address of a pointer outside the block's %u bytes of shared memory", bytes_);
  return kBase + offset;
}

unsigned char* SharedMemory::at(uint32_t address, uint32_t bytes, uint32_t alignment, const char* user) {
  const int64_t offset = int64_t{address} - kBase;
  if (offset < 0 || offset + bytes > bytes_) {
    fail("%s touches %u bytes at offset %ld of shared memory, which has %u", user, bytes, offset, bytes_);
  }
  if (address & (alignment - 1)) fail("%s needs shared offset %ld to be aligned to %u bytes", user, offset, alignment);
  return data() + offset;
}

bool SharedMemory::overrun() const {
  const unsigned char* end = memory_.get() + bytes_;
  return std::count(end, end + margin(), kPoison) != margin();
}

Snapshot SharedMemory::read_async(std::vector<uint32_t> addresses, const char* user) {
  std::vector<Chunk> chunks(addresses.size());
  for (size_t i = 0; i < addresses.size(); ++i) {
    std::memcpy(&chunks[i], at(addresses[i], 16, 16, user), 16);
    this_block().order.check_async_read(this_warp(), addresses[i] - kBase, user);
  }
  return {std::move(addresses), std::move(chunks)};
}

void SharedMemory::check_unchanged(const Snapshot& snapshot, const char* user) const {
  for (size_t i = 0; i < snapshot.addresses.size(); ++i) {
    const uint32_t offset = snapshot.addresses[i] - kBase;
    if (std::memcmp(&snapshot.chunks[i], memory_.get() + offset, 16)) {
      fail("shared offset %u changed between the issue of a %s that reads it and the wait for it", offset, user);
    }
  }
}

}  // namespace sdpa_memeff::emulator

namespace sdpa_memeff::ptx {

using namespace emulator;

unsigned char* dynamic_shared_memory() { return this_block().shared.data(); }
uint32_t shared_address(const void* pointer) { return this_block().shared.address_of(pointer); }

void fence_async_shared() {
  require_capability(90, "fence.proxy.async");
  this_block().order.fence(this_warp());
}

}  // namespace sdpa_memeff::ptx
