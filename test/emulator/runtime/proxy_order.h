// Checks that proxy fences order a block's ordinary accesses to shared memory before those of TMA and wgmma.
//
// A barrier alone does not. The fence must follow the access and precede the asynchronous operation, in an order that
// the program's barriers guarantee. Vector clocks track that order, so a verdict does not depend on the schedule.
//
//   ordinary access    later operation              who may run the fence
//   store              any                          any warp that a barrier has shown the store to
//   load               one that overwrites it       only the warp that loaded: its arrival can overtake the load
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace sdpa_memeff::emulator {

// What a warp knows of each warp of its block, or what a barrier passes on. A warp's epoch advances at each of its
// fences and arrivals.
struct Clock {
  struct Epochs {
    int seen = 0;           // Accesses up to this epoch happened before now.
    int stores_fenced = 0;  // And a fence has followed the stores up to this one.
    int loads_fenced = 0;
  };
  std::array<Epochs, 32> warps;
};

// Offsets count from the start of the block's shared memory. `site` is the code that made an access, for the report.
class ProxyOrder {
 public:
  ProxyOrder(int warps, uint32_t shared_bytes);

  void load(int warp, uint32_t offset, uint32_t bytes, const void* site);
  void store(int warp, uint32_t offset, uint32_t bytes, const void* site);

  void fence(int warp);
  void arrive(int warp, Clock& barrier);
  void acquire(int warp, const Clock& barrier);

  // For the 16 bytes at `offset`, when `warp` issues the operation.
  void check_async_read(int warp, uint32_t offset, const char* operation) const;
  void check_async_write(int warp, uint32_t offset, const char* operation) const;

 private:
  struct Mark {
    int epoch = 0;
    uint32_t site = 0;  // The programs are not position-independent, so code lies below 4 GB.
  };
  struct Store : Mark {
    int warp = 0;
  };

  int& epoch(int warp) { return clocks_[warp].warps[warp].seen; }
  void check_store(int warp, uint32_t offset, const char* operation, const char* verb) const;
  void join(Clock& to, const Clock& from) const;

  std::vector<Clock> clocks_;
  std::vector<Store> stores_;             // The latest, for each 16 bytes.
  std::vector<std::vector<Mark>> loads_;  // Likewise for each warp, up to the highest offset that it has read.
};

}  // namespace sdpa_memeff::emulator
