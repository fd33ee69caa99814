// How a call is divided among the blocks of a Hopper kernel. The kernels read these.
#pragma once

#include "core/schedule.h"
#include "plan/hopper_variants.h"
#include "plan/modes.h"

namespace sdpa_memeff::plan {

struct HopperForward {
  int variant;  // In kForwardVariants.
  bool common;  // Its form; see kRare.
  Arithmetic arithmetic;
  Epilogue epilogue;
  int heads_per_item;     // Above 1, short queries of heads that share K and V fill one tile together.
  Divisor rows_per_head;  // In a tile.
  Divisor key_splits;     // Split s takes every key_splits-th key tile, which spreads any run of visible keys evenly.
  Divisor value_slices;
  Divisor group;  // Query heads for each key head.
  int page_box;   // The rows of a page that TMA loads at a time. 0 if they would be too few, or there are no pages.
  BiasSummary bias_summary;
  Listing listing;
  SlotOrder order;
  Schedule schedule;  // A slot's digits, the fastest first: slice, key split, sample and heads.
};

// How the key tiles' shares of dQ come together. See backward_dq_writer.cuh.
enum class DqMode {
  none,
  direct,     // There is one key tile, whose block writes dQ.
  block_sum,  // One block takes all of a slot's key tiles in turn, and keeps the sum to itself.
  // Blocks add to an fp32 sum, which one pass clears and another converts.
  reduce,
  reduce_ordered,  // From the first keys to the last, so the sum repeats bit for bit.
  // The same without those passes: the first block to visit a tile clears its sum, and the last converts it.
  fused,
  fused_ordered,
};

SDPA_HOST_DEVICE constexpr bool is_shared(DqMode mode) { return mode >= DqMode::reduce; }
SDPA_HOST_DEVICE constexpr bool is_fused(DqMode mode) { return mode >= DqMode::fused; }
constexpr bool needs_conversion(DqMode mode) { return is_shared(mode) && !is_fused(mode); }
SDPA_HOST_DEVICE constexpr bool is_ordered(DqMode mode) {
  return mode == DqMode::reduce_ordered || mode == DqMode::fused_ordered;
}

inline constexpr Features kNotLean = feature::dropout | feature::wide_bias;

struct HopperBackward {
  int variant;  // In kBackwardVariants.
  bool common;  // Its form; see kRare.
  // The call has none of kNotLean, and gets a form of the variant whose schedule needs the registers that they take.
  bool lean;
  Arithmetic arithmetic;
  DqMode dq;
  BiasGradMode bias_grad;
  Divisor head_splits;   // Of the query heads that share a key head.
  Divisor query_splits;  // Split s takes every query_splits-th query tile.
  Divisor heads_per_item;
  Divisor slices;            // Of the gradients' channels.
  bool skips_tiles;          // Some tiles of scores may never be visited.
  int most_key_tiles;        // Of any sequence.
  int64_t block_sum_floats;  // The size of one block's sum for dQ.
  // So that two key tiles seldom wait for the same tile of dQ, key tile t rotates each run of `period` visits by
  // t * stagger.
  int stagger;
  Divisor period;
  // Under a window, each key tile has other queries. It then starts where a walk from the sequence's end would be, had
  // that gone round the window, so that neighbours still read the same rows at about the same time.
  bool aligns_windows;
  BiasSummary bias_summary;
  Listing listing;
  SlotOrder order;
  Schedule schedule;  // A slot's digits, the fastest first: slice, query split, head split, sample and key head.

  SDPA_HOST_DEVICE int splits() const { return head_splits * query_splits; }
};

}  // namespace sdpa_memeff::plan
