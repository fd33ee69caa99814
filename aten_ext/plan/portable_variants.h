// The portable kernels that are compiled. A 16-bit row serves fp16 and bf16.
//
// A block owns `rows` rows of the score matrix, and walks along them in tiles of `columns`. Rows are queries, except in
// the two kernels that sum dK and dV, whose rows are keys.
#pragma once

#include "plan/features.h"

namespace sdpa_memeff::plan {

enum class Pass { forward, backward, query_gradient, key_gradient, bias_gradient };

// The shared memory that a block may have. A multiprocessor has 1 KiB more, and sets that much aside for each block.
inline constexpr int kConsumerMemory = 99 * 1024;  // sm86, sm89 and sm120.
inline constexpr int kA100Memory = 163 * 1024;     // sm90 and sm100 have more, and get the same variants.

// Shared memory in which a block may keep its position.
inline constexpr int kParkingBytes = 128;

constexpr bool is_transposed(Pass pass) { return pass == Pass::backward || pass == Pass::key_gradient; }

// Whether a product leaves out the last quarters of a tile's channels when they are empty. Finer steps would put too
// many branches between the loads and their use.
constexpr bool skips_quarters(int width, int element_bytes) { return width * element_bytes >= 256; }

struct PortableVariant {
  Features features;
  int width;  // Channels in shared memory at a time. Unless `chunked`, the largest head dim.
  int rows;
  int columns;
  // Of 16 rows, for each warp. With one, a warp loads its operands more slowly than the tensor cores multiply them.
  int strips = 1;
  int blocks = 1;        // For one SM, as far as registers go.
  int stages = 1;        // Of Q and dO, in Pass::backward.
  bool chunked = false;  // The block's own rows pass through shared memory for each tile, so any head dim will do.
  int slice = width;     // Channels of the result that one block accumulates.
  // Warps that have the same rows. In Pass::forward each takes a share of a tile's scores, which it passes to the
  // others, and a share of the slice. In Pass::backward one sums dV and the other dK.
  int shares = 1;
  int memory = kConsumerMemory;  // A GPU with less passes this row over.

  constexpr int threads() const { return rows / 16 / strips * shares * 32; }
  constexpr bool skips_nothing_of(int channels) const {
    return !skips_quarters(width, element_bytes(features)) || channels > width / 4 * 3;
  }

  // Operands arrive in two buffers a stage. Behind them lie the block's own rows, unless chunked; dS and a 16-bit
  // bias; the scores that warps pass each other; and three statistics a column.
  constexpr int buffer_bytes() const { return (chunked ? rows + columns : columns) * width * element_bytes(features); }
  constexpr int operand_bytes(Pass pass) const {
    const int own_bytes = (chunked ? 0 : pass == Pass::forward ? 1 : 2) * rows * width * element_bytes(features);
    return 2 * stages * buffer_bytes() + own_bytes + ((pass == Pass::backward) + (shares > 1)) * 4 * rows * columns;
  }
  constexpr int shared_bytes(Pass pass) const {
    return operand_bytes(pass) + (is_transposed(pass) ? stages * 3 * columns * 4 : 0) + kParkingBytes;
  }
};

// The plan takes the narrowest slice that holds the head, and of those the first row that the GPU has the memory for.
// A row of 64 queries is passed over for a taller one, unless it covers the call.

// clang-format off
inline constexpr PortableVariant kPortableForwardVariants[] = {
    {.features = kAnyHalf, .width = 32, .rows = 128, .columns = 64, .strips = 2, .blocks = 3},
    {.features = kAnyHalf, .width = 64, .rows = 64, .columns = 64, .blocks = 4},
    {.features = kBare, .width = 64, .rows = 128, .columns = 128, .strips = 2, .blocks = 2},
    {.features = kAnyHalf, .width = 128, .rows = 64, .columns = 64, .blocks = 3},
    {.features = kBare, .width = 128, .rows = 128, .columns = 64, .strips = 2, .blocks = 2, .memory = kA100Memory},
    {.features = kAnyHalf, .width = 256, .rows = 128, .columns = 64, .memory = kA100Memory},
    {.features = kAnyHalf, .width = 256, .rows = 128, .columns = 32},
    {.features = kAnyHalf, .width = 128, .rows = 64, .columns = 128, .chunked = true, .slice = 512, .shares = 2, .memory = kA100Memory},
    {.features = kAnyHalf, .width = 128, .rows = 64, .columns = 64, .chunked = true, .slice = 512, .shares = 2},
    {.features = kAnyFp32, .width = 64, .rows = 64, .columns = 32, .blocks = 3},
    {.features = kAnyFp32, .width = 128, .rows = 64, .columns = 32, .blocks = 2},
    {.features = kAnyFp32, .width = 64, .rows = 64, .columns = 32, .blocks = 2, .chunked = true, .slice = 256},
    {.features = kAnyFp32, .width = 128, .rows = 64, .columns = 64, .chunked = true, .slice = 512, .shares = 2, .memory = kA100Memory},
    {.features = kAnyFp32, .width = 64, .rows = 64, .columns = 64, .chunked = true, .slice = 512, .shares = 2},
};

// The whole backward pass in one kernel. A call that no row suits gets the two after it.
inline constexpr PortableVariant kPortableBackwardVariants[] = {
    {.features = kAnyHalf, .width = 32, .rows = 128, .columns = 64, .blocks = 2, .stages = 2},
    {.features = kAnyHalf, .width = 64, .rows = 128, .columns = 32, .strips = 2, .blocks = 2, .stages = 2, .memory = kA100Memory},
    {.features = kAnyHalf, .width = 64, .rows = 128, .columns = 64, .stages = 2},
    {.features = kAnyHalf, .width = 128, .rows = 128, .columns = 64, .stages = 2, .memory = kA100Memory},
    {.features = kAnyHalf, .width = 128, .rows = 128, .columns = 32},
    {.features = kAnyHalf, .width = 256, .rows = 64, .columns = 64, .shares = 2, .memory = kA100Memory},
    {.features = kAnyFp32, .width = 64, .rows = 128, .columns = 32},
    {.features = kAnyFp32, .width = 128, .rows = 128, .columns = 16, .memory = kA100Memory},
};

inline constexpr PortableVariant kQueryGradientVariants[] = {
    {.features = kAnyHalf, .width = 64, .rows = 128, .columns = 64},
    {.features = kAnyHalf, .width = 128, .rows = 128, .columns = 64},
    {.features = kAnyHalf, .width = 128, .rows = 128, .columns = 64, .chunked = true, .slice = 256},
    {.features = kAnyFp32, .width = 64, .rows = 128, .columns = 64},
    {.features = kAnyFp32, .width = 64, .rows = 128, .columns = 64, .chunked = true, .slice = 128},
    {.features = kAnyFp32, .width = 64, .rows = 128, .columns = 32, .chunked = true, .slice = 256},
};

inline constexpr PortableVariant kKeyGradientVariants[] = {
    {.features = kAnyHalf, .width = 128, .rows = 128, .columns = 64, .chunked = true, .slice = 128},
    {.features = kAnyFp32, .width = 64, .rows = 128, .columns = 32, .chunked = true, .slice = 128},
};
// clang-format on

// Here every tile belongs to another head or sample, so nothing could stay in shared memory.
inline constexpr PortableVariant kBiasGradientVariants[] = {
    {.features = kAnyHalf, .width = 64, .rows = 64, .columns = 64, .blocks = 2, .chunked = true},
    {.features = kAnyFp32, .width = 32, .rows = 64, .columns = 64, .blocks = 2, .chunked = true},
};

template <Pass kPass>
constexpr const auto& variants_of() {
  if constexpr (kPass == Pass::forward) {
    return kPortableForwardVariants;
  } else if constexpr (kPass == Pass::backward) {
    return kPortableBackwardVariants;
  } else if constexpr (kPass == Pass::query_gradient) {
    return kQueryGradientVariants;
  } else if constexpr (kPass == Pass::key_gradient) {
    return kKeyGradientVariants;
  } else {
    return kBiasGradientVariants;
  }
}

// ---- The two kernels whose tile is one strip, for calls that would leave a larger one mostly empty.

inline constexpr int kStrip = 16;  // Rows of a strip, and keys of a step along it.

struct StripVariant {
  Features features;
  int width;       // The largest head dim.
  int warps;       // The most in a block.
  int blocks = 1;  // Of that size for one SM, as far as registers go.

  constexpr bool has_common_form() const { return (features & feature::half) && (features & kRare); }
  // Of splits, for decoding. Like a rare feature, it takes registers even when unused.
  constexpr bool takes_list(bool common) const { return !common && (features & kRare); }
  constexpr int strip_bytes() const { return kStrip * width * element_bytes(features); }
  // A decoding block holds its strip of Q, and for each warp a strip of K, one of V, and the totals of its rows.
  constexpr int decode_bytes(int its_warps) const {
    return (1 + 2 * its_warps) * strip_bytes() + its_warps * kStrip * 8;
  }
};

inline constexpr int kShortLength = 4 * kStrip;
inline constexpr int kWidestShortBackward = 128;

// clang-format off
inline constexpr StripVariant kDecodeVariants[] = {
    {.features = kAnyHalf, .width = 32, .warps = 16},
    {.features = kAnyHalf, .width = 64, .warps = 16},
    {.features = kAnyHalf, .width = 128, .warps = 12},
    {.features = kAnyHalf, .width = 256, .warps = 8},
    {.features = kAnyFp32, .width = 32, .warps = 16},
    {.features = kAnyFp32, .width = 64, .warps = 12},
    {.features = kAnyFp32, .width = 128, .warps = 12},
    {.features = kAnyFp32, .width = 256, .warps = 6},
    {.features = kUnmasked, .width = 64, .warps = 16},  // For many short sequences, which are mostly set-up.
};

inline constexpr StripVariant kShortBackwardVariants[] = {
    {.features = kAnyHalf & ~feature::open_end, .width = 32, .warps = 4, .blocks = 5},
    {.features = kAnyHalf & ~feature::open_end, .width = 64, .warps = 4, .blocks = 4},
    {.features = kAnyHalf & ~feature::open_end, .width = kWidestShortBackward, .warps = 4, .blocks = 3},
    {.features = kAnyFp32 & ~feature::open_end, .width = 32, .warps = 4, .blocks = 4},
    {.features = kAnyFp32 & ~feature::open_end, .width = 64, .warps = 4, .blocks = 3},
    {.features = kAnyFp32 & ~feature::open_end, .width = kWidestShortBackward, .warps = 4, .blocks = 2},
};
// clang-format on

}  // namespace sdpa_memeff::plan
