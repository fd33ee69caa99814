// Plans for the two kernels that work in strips of 16 rows, for calls that would leave a tile mostly empty.
#pragma once

#include <optional>

#include "plan/portable.h"

namespace sdpa_memeff::portable {

inline constexpr int kStrip = 16;  // Rows of a strip, and keys of a step along it.

struct StripVariant {
  int bytes;       // Of an element. A variant for 2 is compiled for both f16 and bf16.
  int width;       // The largest head dim.
  int warps;       // The most in a block.
  int blocks = 1;  // Of that size for one SM, as far as registers go.

  constexpr int strip_bytes() const { return kStrip * width * bytes; }
};

// The plans take the first row that is wide enough.

// clang-format off
inline constexpr StripVariant kStripForwardVariants[] = {
    {.bytes = 2, .width = 32, .warps = 16},
    {.bytes = 2, .width = 64, .warps = 16},
    {.bytes = 2, .width = 128, .warps = 12},
    {.bytes = 2, .width = 256, .warps = 8},
    {.bytes = 4, .width = 32, .warps = 16},
    {.bytes = 4, .width = 64, .warps = 12},
    {.bytes = 4, .width = 128, .warps = 12},
    {.bytes = 4, .width = 256, .warps = 6},
};

inline constexpr StripVariant kShortBackwardVariants[] = {
    {.bytes = 2, .width = 32, .warps = 4, .blocks = 5},
    {.bytes = 2, .width = 64, .warps = 4, .blocks = 4},
    {.bytes = 2, .width = 128, .warps = 4, .blocks = 3},
    {.bytes = 4, .width = 32, .warps = 4, .blocks = 4},
    {.bytes = 4, .width = 64, .warps = 4, .blocks = 3},
    {.bytes = 4, .width = 128, .warps = 4, .blocks = 2},
};
// clang-format on

// A block holds its strip of Q, and for each warp a strip of K, one of V, and the totals of its rows.
constexpr int strip_forward_bytes(const StripVariant& variant, int warps) {
  return (1 + 2 * warps) * variant.strip_bytes() + warps * kStrip * 8;
}

struct StripForwardPlan {
  int index;
  int warps;
  Grid grid;
  HeadPacking packing;
};

// Whether both passes of an fp32 call keep to this family, whose rounding of the scores differs from Hopper's. The
// batch has no say in it, because vmap may give the two passes different ones.
bool stays_portable_in_fp32(const Problem& problem, bool trains);

// A call `trains` if it saves its logsumexp.
std::optional<StripForwardPlan> plan_strip_forward(const Problem& problem, bool trains, const cuda::Device& device);

struct ShortBackwardPlan {
  int index;
  int query_strips;
  int key_strips;
  int parts;            // Blocks for each head, which take turns at the samples.
  bool sums_grad_bias;  // Over the samples: in shared memory, and then over the parts.
  int shared_bytes;

  int warps() const { return larger(query_strips, key_strips); }
};

std::optional<ShortBackwardPlan> plan_short_backward(const BackwardParams& params, const cuda::Device& device);

}  // namespace sdpa_memeff::portable
