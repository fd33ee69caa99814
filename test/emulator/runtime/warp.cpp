// Instructions that the lanes of a warp execute together: the last lane to arrive does the work for all.
#include <algorithm>
#include <bit>

#include "runtime/machine.h"

namespace sdpa_memeff::emulator {
namespace {

// Returns false while a lane of the leader's mask is missing.
bool try_collective(Warp& warp, int leader) {
  const unsigned mask = warp.masks[leader], members = mask & warp.alive;
  const Collective collective = warp.collectives[leader];
  if (members & ~warp.gathered) return false;
  void* operands[32];
  for (int lane = 0; lane < 32; ++lane) {
    operands[lane] = members >> lane & 1 ? warp.operands[lane] : nullptr;
    if (!(members >> lane & 1)) continue;
    if (warp.masks[lane] != mask) return false;
    if (warp.collectives[lane] != collective)
      fail("lanes %d and %d meet at different warp-wide instructions", lane, leader);
  }
  if (collective) collective(operands);
  warp.gathered &= ~members;
  warp.ready |= members;
  return true;
}

struct Shuffle {
  uint64_t bits;
  int source;
  uint64_t result;
};

void shuffle_all(void* const (&operands)[32]) {
  for (void* lane : operands) {
    if (!lane) continue;
    Shuffle& shuffle = *static_cast<Shuffle*>(lane);
    const auto* source = static_cast<const Shuffle*>(operands[shuffle.source]);
    shuffle.result = source ? source->bits : ~uint64_t{0};
  }
}

struct Reduce {
  Reduction reduction;
  int64_t value;
};

int64_t combine(Reduction reduction, int64_t a, int64_t b) {
  switch (reduction) {
    case Reduction::bit_or:
      return a | b;
    case Reduction::bit_and:
      return a & b;
    case Reduction::add:
      return a + b;
    case Reduction::max:
      return std::max(a, b);
    default:
      return std::min(a, b);
  }
}

void reduce_all(void* const (&operands)[32]) {
  Reduce* total = nullptr;
  for (void* lane : operands) {
    Reduce* term = static_cast<Reduce*>(lane);
    if (term && total) term->value = combine(term->reduction, term->value, total->value);
    if (term) total = term;
  }
  for (void* lane : operands) {
    if (lane) static_cast<Reduce*>(lane)->value = total->value;
  }
}

}  // namespace

void run_collective(unsigned mask, Collective collective, void* operands) {
  Warp& warp = *this_thread().warp;
  const unsigned lane = this_thread().lane, gathered = warp.gathered |= 1u << lane;
  if (!(mask >> lane & 1)) fail("the mask %#x of a warp-wide instruction leaves out the lane that runs it", mask);
  const bool last = !(mask & warp.alive & ~gathered);
  warp.masks[lane] = mask;
  warp.collectives[lane] = collective;
  warp.operands[lane] = operands;
  if (!last || !try_collective(warp, lane)) suspend(Wait::warp);
}

void finish_collectives(Warp& warp) {
  for (int lane = 0; lane < 32 && warp.gathered; ++lane) {
    if (warp.gathered >> lane & 1) try_collective(warp, lane);
  }
}

uint64_t shuffle_bits(unsigned mask, uint64_t bits, int source_lane) {
  Shuffle shuffle{bits, source_lane % 32, 0};
  run_collective(mask, shuffle_all, &shuffle);
  return shuffle.result;
}

int64_t reduce(unsigned mask, Reduction reduction, int64_t value) {
  Reduce term{reduction, value};
  run_collective(mask, reduce_all, &term);
  return term.value;
}

}  // namespace sdpa_memeff::emulator

void __syncwarp(unsigned mask) { sdpa_memeff::emulator::run_collective(mask, nullptr, nullptr); }
