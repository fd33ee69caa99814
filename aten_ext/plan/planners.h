// What the planners of the several kernels share. Only plan/ includes this.
#pragma once

#include <limits>

#include "plan/plan.h"

namespace sdpa_memeff::plan {

// ---- Each is empty if no row of its table can run the call. plan.cpp decides which to ask.

std::optional<HopperForward> plan_hopper_forward(const Problem& problem, bool trains, const Target& target);
std::optional<HopperBackward> plan_hopper_backward(const BackwardParams& params, const Target& target);
std::optional<Decode> plan_decode(const Problem& problem, const Target& target);
std::optional<ShortBackward> plan_short_backward(const BackwardParams& params, const Target& target);

// These are asked last, and throw instead.
HopperForward plan_hopper_refine_lse(const Problem& problem, const Target& target);
PortableForward plan_portable_forward(const Problem& problem, const Target& target);
PortableBackward plan_portable_backward(const BackwardParams& params, float large_logsumexp, const Target& target);

// The cheapest row of a table among those whose features cover the call. cost(row) is empty for one that it won't fit.
template <class Variant, size_t kCount, class Cost>
std::optional<int> choose_variant(Kernel kernel, const Variant (&table)[kCount], const Problem& problem,
                                  const Target& target, Cost cost) {
  const Features needed = features_of(problem);
  std::optional<int> best;
  double lowest = std::numeric_limits<double>::infinity();
  for (int row = 0; row < static_cast<int>(kCount); ++row) {
    const std::optional<double> value = needed & ~table[row].features ? std::nullopt : cost(row);
    if (!value) continue;
    if (target.forced && target.forced->kernel == kernel && target.forced->variant == row) return row;
    if (*value >= lowest) continue;
    best = row;
    lowest = *value;
  }
  return best;
}

BiasGradMode choose_bias_grad(const BackwardParams& params, bool deterministic);

// ---- Ragged calls

// A call of equal sequences that takes about as long.
Problem typical(Problem problem);

// Whether some samples may have far fewer keys to read than others.
bool has_uneven_keys(const Problem& problem);

Listing list_tiles(const Problem& problem, Listing::Of of, int rows);
Listing list_splits(const Problem& problem, double wanted_entries, int fewest_keys);

// ---- Portable

inline bool is_short(const Problem& problem) { return larger(problem.queries, problem.keys) <= kShortLength; }

inline Arithmetic portable_arithmetic(const Problem& problem, const Target& target) {
  if (problem.dtype != DType::f32) return Arithmetic::native;
  return target.allow_tf32 ? Arithmetic::tf32 : Arithmetic::tf32x3;
}

// The decoding kernel's blocks before split-K.
Grid grid_of_strips(const Problem& problem);

// ---- Hopper

std::optional<int> choose_backward_variant(const Problem& problem, const Target& target);

// A backward pass needs bf16x3 for the range of its gradients, and must find the very scores that made the output.
// Dropout needs it too: once a row has lost its dominant key, it is made of weights too small for fp16 pieces.
inline Arithmetic hopper_arithmetic(const Problem& problem, bool trains, const Target& target) {
  if (problem.dtype != DType::f32) return Arithmetic::native;
  if (target.allow_tf32) return Arithmetic::bf16x2;
  return trains || problem.dropout ? Arithmetic::bf16x3 : Arithmetic::fp16x2_if_accurate;
}

inline bool may_skip_tiles(const Problem& problem) {
  return problem.mask || problem.band.bounded() || problem.varlen || problem.ranges || problem.pages;
}

// The most keys that a tile of `rows` queries visits, and how many on average. A mask or ranges count as causal.
int keys_reached(const Problem& problem, int rows);
int keys_visited(const Problem& problem, int rows);

// What the dtype and the head dim multiply an effort by; see Tuning.
inline double effort_of_inputs(const Problem& problem, const Tuning& tuning) {
  return (problem.dtype == DType::f32 ? tuning.fp32_effort : 1) * larger(problem.head_dim / 64., 1.);
}

// `effort` is the pass's time for a score, in forward passes.
bool repays_bias_summary(const Problem& problem, int query_tile, int key_tile, double effort, const Target& target);

// Items that may be split to keep more multiprocessors busy. Times are in tiles.
struct Splittable {
  int64_t items;
  int tiles;            // Of the longest item.
  double evenness = 1;  // The mean item's share of that.
  double item_time;     // To start and finish one.
  double merge_time;
  int most_splits;
};

// The splits that finish soonest. Their partial results never take the memory of more than four rounds of items.
int best_splits(const Splittable& work, const Target& target);

int largest_divisor(int number, int at_most);

SlotOrder order_slots(const Problem& problem, int heads, const Listing& listing);

struct Workload {
  SlotOrder order;
  Listing listing;
  int tiles;       // Of the longest sample.
  int visits = 0;  // That an item makes at most.
  int64_t slots;
  int resident_blocks;   // That the GPU runs at once.
  int64_t together;      // Neighbouring slots of a sample that read the same data, and may wait for each other.
  int64_t shared_bytes;  // What every tile of such a group reads.
  bool uneven;
  bool drifts;           // Equal items may drift apart.
  int fewest_slots = 1;  // In a section.
};

// No section parts slots that belong together. Throws if there are too many items to count in 32 bits.
Schedule make_schedule(const Workload& work, const Tuning& tuning);

}  // namespace sdpa_memeff::plan
