// The portable kernels that are compiled.
//
// A block owns `rows` rows of the score matrix, 16 to a warp, and walks along them in tiles of `columns`. Rows are
// queries, except in the kernel for dK and dV, whose rows are keys.
#pragma once

#include "core/host_device.h"

namespace sdpa_memeff::portable {

enum class Pass { forward, query_gradient, key_gradient, bias_gradient };

// What sm86, sm89 and sm120 allow a block. Every variant fits.
inline constexpr int kSharedMemoryLimit = 99 * 1024;

// Shared memory in which a block may keep its position.
inline constexpr int kParkingBytes = 128;

struct Variant {
  int bytes;  // Of an element. A variant for 2 is compiled for both f16 and bf16.
  int width;  // Channels in shared memory at a time. Unless `streamed`, the largest head dim.
  int rows;
  int columns;
  int blocks = 1;         // For one SM, as far as registers go.
  bool streamed = false;  // The block's own rows pass through shared memory for each tile, so any head dim will do.
  int slice = width;      // Channels of the result that one block accumulates.

  constexpr int threads() const { return rows / 16 * 32; }

  // Operands arrive in two slots. Behind them lie the block's own rows, unless streamed, and three statistics a column.
  constexpr int slot_bytes() const { return (streamed ? rows + columns : columns) * width * bytes; }
  constexpr int operand_bytes(Pass pass) const {
    return 2 * slot_bytes() + (streamed ? 0 : pass == Pass::forward ? 1 : 2) * rows * width * bytes;
  }
  constexpr int shared_bytes(Pass pass) const {
    return operand_bytes(pass) + (pass == Pass::key_gradient ? 3 * columns * 4 : 0) + kParkingBytes;
  }
};

// The plan takes the first row that is wide enough. Tall blocks halve the traffic from L2, so a short one is taken
// only for a call that it covers, and must come first.

inline constexpr Variant kForwardVariants[] = {
    {.bytes = 2, .width = 64, .rows = 64, .columns = 64, .blocks = 4},
    {.bytes = 2, .width = 64, .rows = 128, .columns = 64, .blocks = 2},
    {.bytes = 2, .width = 128, .rows = 64, .columns = 64, .blocks = 3},
    {.bytes = 2, .width = 128, .rows = 128, .columns = 64},
    {.bytes = 2, .width = 256, .rows = 128, .columns = 32},
    {.bytes = 2, .width = 128, .rows = 128, .columns = 64, .streamed = true, .slice = 256},
    {.bytes = 4, .width = 64, .rows = 128, .columns = 64},
    {.bytes = 4, .width = 128, .rows = 64, .columns = 32, .blocks = 2},
    {.bytes = 4, .width = 128, .rows = 128, .columns = 32},
    {.bytes = 4, .width = 64, .rows = 64, .columns = 32, .blocks = 2, .streamed = true, .slice = 256},
    {.bytes = 4, .width = 64, .rows = 128, .columns = 64, .streamed = true, .slice = 256},
};

inline constexpr Variant kQueryGradientVariants[] = {
    {.bytes = 2, .width = 64, .rows = 128, .columns = 64},
    {.bytes = 2, .width = 128, .rows = 128, .columns = 64},
    {.bytes = 2, .width = 128, .rows = 128, .columns = 64, .streamed = true, .slice = 256},
    {.bytes = 4, .width = 64, .rows = 128, .columns = 64},
    {.bytes = 4, .width = 64, .rows = 128, .columns = 64, .streamed = true, .slice = 128},
    {.bytes = 4, .width = 64, .rows = 128, .columns = 32, .streamed = true, .slice = 256},
};

inline constexpr Variant kKeyGradientVariants[] = {
    {.bytes = 2, .width = 64, .rows = 128, .columns = 64},
    {.bytes = 2, .width = 128, .rows = 128, .columns = 64},
    {.bytes = 2, .width = 128, .rows = 128, .columns = 64, .streamed = true, .slice = 128},
    {.bytes = 4, .width = 64, .rows = 128, .columns = 64},
    {.bytes = 4, .width = 64, .rows = 128, .columns = 32, .streamed = true, .slice = 128},
};

// Here every tile belongs to another head or sample, so nothing could stay in shared memory.
inline constexpr Variant kBiasGradientVariants[] = {
    {.bytes = 2, .width = 64, .rows = 64, .columns = 64, .blocks = 2, .streamed = true},
    {.bytes = 4, .width = 32, .rows = 64, .columns = 64, .blocks = 2, .streamed = true},
};

template <Pass kPass>
constexpr const auto& variants_of() {
  if constexpr (kPass == Pass::forward) {
    return kForwardVariants;
  } else if constexpr (kPass == Pass::query_gradient) {
    return kQueryGradientVariants;
  } else if constexpr (kPass == Pass::key_gradient) {
    return kKeyGradientVariants;
  } else {
    return kBiasGradientVariants;
  }
}

}  // namespace sdpa_memeff::portable
