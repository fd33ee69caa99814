// Chooses a Hopper kernel and divides a call among blocks, from sizes and strides alone.
#pragma once

#include <optional>

#include "core/params.h"
#include "cuda/context.h"
#include "plan/hopper_variants.h"
#include "plan/schedule.h"

namespace sdpa_memeff::plan {

struct HopperForward {
  int variant;            // In kForwardVariants.
  int heads_per_item;     // Above 1, short queries of heads that share K and V fill one tile together.
  Divisor rows_per_head;  // In a tile.
  Divisor key_splits;     // Split s takes every key_splits-th key tile, which spreads any run of visible keys evenly.
  Divisor value_slices;
  Divisor group;  // Query heads for each key head.
  bool summarize_bias;
  bool stages_output;
  bool cuts_pieces;  // Each block has one item, and cuts exact pieces of its fp32 K and V itself.
  StreamOrder order;
  Schedule schedule;  // A stream is ((sample and heads) * key_splits + split) * value_slices + slice.
};

enum class BiasGrad {
  none,
  stored,   // Every score has its own element.
  reduced,  // Samples or heads share elements, so blocks add to an fp32 buffer.
  left,     // To the portable family's kernel for it, which sums over anything, and in a fixed order.
};

struct HopperBackward {
  int variant;           // In kBackwardVariants.
  Divisor head_splits;   // Of the query heads that share a key head.
  Divisor query_splits;  // Split s takes every query_splits-th query tile.
  Divisor heads_per_item;
  Divisor slices;          // Of the gradients' channels.
  bool skips_tiles;        // Some tiles of scores may never be visited.
  int most_key_tiles;      // Of any sequence.
  bool owns_streams;       // A block takes all of a stream's key tiles in turn, and keeps a sum for dQ of its own.
  int64_t own_sum_floats;  // The size of that.
  bool direct_dq;          // One block sees all of a query's keys, so it writes dQ itself.
  bool ordered_dq;  // Blocks add to a tile of dQ from the last keys to the first, so the sum repeats bit for bit.
  bool relays_dq;   // The first block to reach a tile of dQ clears its sum, and the last writes dQ, so no pass has to.
  // An item's visits go in laps. Key tile t starts each lap t * stagger visits in, so that two seldom meet at a tile.
  int stagger;
  Divisor lap;
  BiasGrad bias_grad;
  bool summarize_bias;
  StreamOrder order;
  Schedule schedule;  // A stream's digits, the fastest first: slice, query split, head split, sample and key head.

  SDPA_HOST_DEVICE int splits() const { return head_splits * query_splits; }
  SDPA_HOST_DEVICE bool draws_tickets() const { return relays_dq && !ordered_dq; }
};

// Both are empty for a call that is the portable family's. A call `trains` if it saves its logsumexp.
std::optional<HopperForward> plan_hopper_forward(const Problem& problem, bool trains, const cuda::Device& device);
std::optional<HopperBackward> plan_hopper_backward(const BackwardParams& params, const cuda::Device& device,
                                                   bool deterministic);

// A forward pass that only recovers the sums of rows with a large logsumexp, for a call that has a backward plan.
HopperForward plan_hopper_replay(const Problem& problem, const cuda::Device& device);

}  // namespace sdpa_memeff::plan
