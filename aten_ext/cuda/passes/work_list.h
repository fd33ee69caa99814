// The work of a ragged call, listed on the device with the longest first. All heads share one list.
#pragma once

#include "core/params.h"
#include "cuda/context.h"
#include "cuda/tile/summary.h"
#include "plan/modes.h"

namespace sdpa_memeff::passes {

struct alignas(16) Work {
  int batch;
  int tile;
  int split = 0;
  int splits = 1;
};

struct WorkList {
  Work* entries = nullptr;
  int* count = nullptr;
  Range* splits = nullptr;  // [batch], in a list of splits: each sample's entries.
  int* tickets = nullptr;   // [batch, Listing::tickets], zeroed.

  SDPA_HOST_DEVICE explicit operator bool() const { return entries != nullptr; }
};

// A call with ranges needs their summary, in the listing's tiles. Also zeroes `*counter`, if given.
WorkList list_work(const Problem& problem, const plan::Listing& listing, const tile::RangeSummary& ranges,
                   const cuda::Context& context, int* counter = nullptr);

}  // namespace sdpa_memeff::passes
