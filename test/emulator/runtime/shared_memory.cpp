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

SharedMemory::SharedMemory(uint32_t bytes, unsigned block_index)
    : bytes_(bytes), async_view_(bytes, block_index % 2 ? 0x3c : kPoison) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 1024, bytes + margin())) throw std::bad_alloc();
  memory_.reset(static_cast<unsigned char*>(memory));
  std::memset(memory, kPoison, bytes + margin());
  std::copy(async_view_.begin(), async_view_.end(), memory_.get());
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

void SharedMemory::write_async(uint32_t address, const Chunk& chunk, const char* user) {
  std::memcpy(at(address, 16, 16, user), &chunk, 16);
  std::memcpy(&async_view_[address - kBase], &chunk, 16);
}

Snapshot SharedMemory::read_async(std::vector<uint32_t> addresses, const char* user) {
  if (fenced_) std::memcpy(async_view_.data(), data(), bytes_);
  fenced_ = false;
  std::vector<Chunk> chunks(addresses.size());
  for (size_t i = 0; i < addresses.size(); ++i) {
    const uint32_t offset = addresses[i] - kBase;
    std::memcpy(&chunks[i], at(addresses[i], 16, 16, user), 16);
    if (std::memcmp(&chunks[i], &async_view_[offset], 16)) {
      fail("%s reads shared offset %u, which was stored to with no fence_async_shared() since", user, offset);
    }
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
  this_block().shared.fence();
}

}  // namespace sdpa_memeff::ptx
