// A block's shared memory, and the checks on what the asynchronous units read from it.
#pragma once

#include <array>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <vector>

namespace sdpa_memeff::emulator {

// Bytes of this value are NaN in every floating-point type.
inline constexpr unsigned char kPoison = 0xff;

// Swizzles and asynchronous copies move 16 bytes at a time.
using Chunk = std::array<uint16_t, 8>;

// `width` is the swizzle's, in bytes: 32, 64 or 128, or 16 for none.
inline uint32_t swizzle(uint32_t address, uint32_t width) { return address ^ (address >> 3 & (width - 16)); }

// The chunks that a product or a bulk store reads, as they were when it was issued.
struct Snapshot {
  std::vector<uint32_t> addresses;
  std::vector<Chunk> chunks;
};

class SharedMemory {
 public:
  static constexpr uint32_t kBase = 1024;  // As on Hopper, where the system keeps the first kilobyte.

  // Starts as NaN in even blocks and as finite numbers in odd ones, since leftovers differ between multiprocessors.
  SharedMemory(uint32_t bytes, unsigned block_index);

  unsigned char* data() { return memory_.get(); }
  uint32_t size() const { return bytes_; }
  bool contains(const void* pointer, size_t bytes) const;
  uint32_t address_of(const void* pointer) const;
  unsigned char* at(uint32_t address, uint32_t bytes, uint32_t alignment, const char* user);
  bool overrun() const;  // Whether something was stored just past the end.

  // For the running thread's wgmma or bulk store.
  Snapshot read_async(std::vector<uint32_t> addresses, const char* user);
  void check_unchanged(const Snapshot& snapshot, const char* user) const;

 private:
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  uint32_t bytes_;
  std::unique_ptr<unsigned char, Free> memory_;
};

}  // namespace sdpa_memeff::emulator
