// The choices that the plans of both kernel families make.
#pragma once

#include "core/host_device.h"

namespace sdpa_memeff::plan {

// How the tensor cores multiply. For fp32, each number is a sum of so many pieces of a narrower type.
enum class Arithmetic {
  native,  // 16-bit inputs as they are.
  tf32,    // Portable, where the user allows TF32.
  tf32x3,  // Portable: two pieces, three products.
  bf16x2,  // Hopper, where the user allows TF32: three products, and still finer than that.
  bf16x3,  // Hopper: six products, over all of fp32's range.
  // Hopper inference: three products. The pass that cuts the pieces falls back to bf16x3 if the inputs need its range.
  fp16x2_if_accurate,
};

// What a forward kernel does with a finished row.
enum class Epilogue {
  direct,   // Writes the output from registers.
  staged,   // Writes it through shared memory, by TMA.
  split_k,  // Writes its split's share, for a pass to merge.
  lse_low,  // For a backward pass: writes only the low part of each large logsumexp.
};

// How a backward kernel that holds dS hands it over as the bias's gradient.
enum class BiasGradMode {
  none,
  stored,     // Every score has its own element.
  reduced,    // Samples or heads share elements, so blocks add to an fp32 sum.
  delegated,  // To the portable family's kernel for it, which sums over anything, and in a fixed order.
};

// The pass that finds tiles of a bias that hide their keys or add nothing.
struct BiasSummary {
  bool wanted = false;
  // Skipping tiles of -1e4 takes a proof that reads Q and K. Each row read must spare so many scores.
  float scores_per_row = 0;
};

// The pass that lists a ragged call's work on the device, longest first, because the host knows no lengths.
struct Listing {
  enum class Of {
    nothing,
    query_tiles,  // Each sequence's from the last, which under a causal mask is the longest.
    key_tiles,    // From the first, likewise.
    key_splits,   // Of sequences that have one tile of queries: the more keys, the more splits.
  } of = Of::nothing;
  int capacity = 0;  // The most entries that any lengths can give.
  int rows = 0;      // Of a tile, or the fewest keys of a split.
  int tickets = 0;   // Counters for each sample, by which its splits find out which of them is the last to finish.

  SDPA_HOST_DEVICE explicit operator bool() const { return of != Of::nothing; }
  SDPA_HOST_DEVICE bool splits_keys() const { return of == Of::key_splits; }
};

}  // namespace sdpa_memeff::plan
