// One block sorts units of work by their cost, and each unit writes its entries of the list.
//
// The sort is coarse and stable, so that neighbouring tiles, which read the same rows, stay together.
#include "cuda/passes/sequences.cuh"
#include "cuda/passes/work_list.h"

namespace sdpa_memeff::passes {
namespace {

using Of = plan::Listing::Of;

constexpr int kListWarps = 8;
constexpr int kListThreads = 32 * kListWarps;
constexpr int kBuckets = 32;

struct ListArgs {
  Problem problem;
  plan::Listing listing;
  tile::RangeSummary ranges;
  WorkList list;
  int* counter;
};

struct Shared {
  int positions[kBuckets][kListWarps];  // At first counts. A thread looks after one of these.
  int sums[kListWarps];
  float keys[kListWarps];
};

struct Unit {
  int entries = 0;
  int cost = 0;  // Of each, in rows to read.

  // Two to an octave, the costliest first.
  SDPA_DEVICE int bucket() const {
    return larger(kBuckets - 1 - ((__float_as_int(static_cast<float>(cost / 32 + 1)) >> 22) - 254), 0);
  }
};

// Calls write(index, unit, the position of its first entry) for each unit, and returns the number of entries.
template <class FindUnit, class Write>
SDPA_DEVICE int sort_units(Shared& shared, int units, FindUnit find_unit, Write write) {
  const int warp = threadIdx.x / 32, lane = tile::lane_index(), share = round_up(ceil_div(units, kListWarps), 32);
  const int begin = warp * share, end = smaller(begin + share, units);
  int& own = shared.positions[threadIdx.x / kListWarps][threadIdx.x % kListWarps];
  own = 0;
  __syncthreads();
  for (int index = begin + lane; index < end; index += 32) {
    const Unit unit = find_unit(index);
    atomicAdd(&shared.positions[unit.bucket()][warp], unit.entries);
  }
  __syncthreads();

  // From counts to the sums of all those before.
  int through = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(tile::kAllLanes, through, distance);
    through += lane >= distance ? earlier : 0;
  }
  if (lane == 31) shared.sums[warp] = through;
  __syncthreads();
  int total = 0;
#pragma unroll
  for (int other = 0; other < kListWarps; ++other) {
    through += other < warp ? shared.sums[other] : 0;
    total += shared.sums[other];
  }
  own = through - own;
  __syncthreads();

  for (int first = begin; first < end; first += 32) {
    const Unit unit = first + lane < end ? find_unit(first + lane) : Unit{};
    const int bucket = unit.bucket();
    int position = shared.positions[bucket][warp];
#pragma unroll 8
    for (int other = 0; other < 32; ++other) {
      const int its_bucket = __shfl_sync(tile::kAllLanes, bucket, other);
      const int its_entries = __shfl_sync(tile::kAllLanes, unit.entries, other);
      position += other < lane && its_bucket == bucket ? its_entries : 0;
    }
    __syncwarp();
    atomicAdd(&shared.positions[bucket][warp], unit.entries);
    if (first + lane < end) write(first + lane, unit, position);
    __syncwarp();
  }
  return total;
}

// A unit is a sequence, with an entry for each of its tiles.
SDPA_DEVICE int list_sequences(const ListArgs& args, Shared& shared) {
  const plan::Listing& listing = args.listing;
  const auto find_unit = [&](int batch) {
    const Sequence sequence = args.problem.sequence(batch);
    return listing.of == Of::query_tiles ? Unit{ceil_div(sequence.queries, listing.rows), sequence.keys}
                                         : Unit{ceil_div(sequence.keys, listing.rows), sequence.queries};
  };
  return sort_units(shared, args.problem.batch, find_unit, [&](int batch, const Unit& unit, int position) {
    if (position < 0 || unit.entries > listing.capacity - position) return;  // Only sequences that overlap get here.
    for (int n = 0; n < unit.entries; ++n) {
      args.list.entries[position + n] = {batch, listing.of == Of::key_tiles ? n : unit.entries - 1 - n};
    }
  });
}

// A unit is a tile. One of keys costs as much as the whole document that it lies in, so that a document's tiles run
// together, and find its rows of Q, dO and dQ in the cache.
SDPA_DEVICE int list_ranged_tiles(const ListArgs& args, Shared& shared) {
  const bool of_queries = args.listing.of == Of::query_tiles;
  const int tiles = args.listing.capacity / args.problem.batch;
  const auto work_of = [&](int index) {
    return Work{index / tiles, of_queries ? tiles - 1 - index % tiles : index % tiles};
  };
  const auto find_unit = [&](int index) {
    const Work work = work_of(index);
    int query_tile = work.tile;
    if (!of_queries) {
      const Range visitors = args.ranges.visitors(work.batch, work.tile);
      if (visitors.is_empty()) return Unit{1, 0};
      query_tile = visitors.end - 1;
    }
    const Range keys = args.ranges.reach(work.batch, query_tile).any;
    return Unit{1, 32 * (keys.end - keys.begin)};
  };
  return sort_units(shared, args.listing.capacity, find_unit,
                    [&](int index, const Unit&, int position) { args.list.entries[position] = work_of(index); });
}

// The share of a row of a mask or a bias that shows its keys, by a few of them.
SDPA_DEVICE float share_shown(const ScoreView& view, int batch, int query, Range keys) {
  constexpr int kProbes = 32;
  const auto count = [&](auto shows) {
    int shown = 0;
#pragma unroll
    for (int probe = 0; probe < kProbes; ++probe) {
      shown += shows(keys.begin + static_cast<int>(int64_t{keys.end - keys.begin} * probe / kProbes));
    }
    return smaller(shown + 0.5f, 1.f * kProbes) / kProbes;
  };
  const auto at = [&]<class T>(T, int column) {
    return static_cast<const T*>(view.data) + view.offset(batch, 0, query, column);
  };
  switch (view.dtype) {
    case DType::boolean:
      return count([&](int key) { return __ldg(at(uint8_t{}, key)) != 0; });
    case DType::bits:
      return count([&](int key) { return __ldg(at(uint32_t{}, key / 32)) >> key % 32 & 1; });
    case DType::f16:
      return count([&](int key) { return tile::load_element<DType::f16>(at(uint16_t{}, key)) > tile::kBelow8192; });
    case DType::bf16:
      return count([&](int key) { return tile::load_element<DType::bf16>(at(uint16_t{}, key)) > tile::kBelow8192; });
    case DType::f32:
      return count([&](int key) { return __ldg(at(0.f, key)) > tile::kBelow8192; });
  }
  return 1.f;
}

// Splits take turns at a sequence's keys, so a wrong estimate costs only time.
SDPA_DEVICE int estimate_keys(const Problem& problem, int batch) {
  const Sequence sequence = problem.sequence(batch);
  if (sequence.queries == 0) return 0;
  const Range keys = problem.keys_seen_by(sequence, batch, sequence.queries - 1);
  if (keys.is_empty()) return 0;
  const ScoreView& view = problem.mask ? problem.mask : problem.bias;
  return (keys.end - keys.begin) * (view ? share_shown(view, batch, sequence.queries - 1, keys) : 1.f);
}

// A unit is a sequence, with an entry for each of its splits, which are all of about one size.
SDPA_DEVICE int list_splits(const ListArgs& args, Shared& shared) {
  const int samples = args.problem.batch;
  for (int i = threadIdx.x; i < samples * args.listing.tickets; i += kListThreads) args.list.tickets[i] = 0;
  float keys = 0.f;
  for (int batch = threadIdx.x; batch < samples; batch += kListThreads) {
    const int estimate = estimate_keys(args.problem, batch);
    args.list.splits[batch].end = estimate;  // Until the sort is done with it.
    keys += estimate;
  }
  keys = across_warp(keys, [](float a, float b) { return a + b; });
  if (tile::lane_index() == 0) shared.keys[threadIdx.x / 32] = keys;
  __syncthreads();
  keys = 0.f;
#pragma unroll
  for (int warp = 0; warp < kListWarps; ++warp) keys += shared.keys[warp];

  // The margin is far above the rounding of that sum, so the entries stay within the capacity.
  const float size = larger<float>(1.01f * keys / (args.listing.capacity - samples), args.listing.rows);
  const auto find_unit = [&](int batch) {
    const int estimate = args.list.splits[batch].end, splits = 1 + static_cast<int>(estimate / size);
    return Unit{splits, estimate / splits};
  };
  return sort_units(shared, samples, find_unit, [&](int batch, const Unit& unit, int position) {
    args.list.splits[batch] = {position, position + unit.entries};
    for (int split = 0; split < unit.entries; ++split) {
      args.list.entries[position + split] = {batch, 0, split, unit.entries};
    }
  });
}

template <int (*kList)(const ListArgs&, Shared&)>
__global__ void __launch_bounds__(kListThreads) list_work_kernel(const __grid_constant__ ListArgs args) {
  begin_pass();
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared_memory());
  const Problem& problem = args.problem;
  bool broken = false;
  for (int batch = threadIdx.x; problem.varlen && batch < problem.batch; batch += kListThreads) {
    broken |= ends_before_its_start(problem.varlen, batch);
  }
  const int count = kList(args, shared);
  // Sequences that overlap could wait for each other. They get no work, and finish_packed() makes the results NaN.
  broken = __syncthreads_or(broken) || count < 0 || count > args.listing.capacity;
  if (threadIdx.x > 0) return;
  *args.list.count = broken ? 0 : count;
  if (args.counter) *args.counter = 0;
}

}  // namespace

WorkList list_work(const Problem& problem, const plan::Listing& listing, const tile::RangeSummary& ranges,
                   const cuda::Context& context, int* counter) {
  const size_t samples = listing.splits_keys() ? problem.batch : 0;
  int* memory = context.scratch<int>(4 * (size_t{1} + listing.capacity) + samples * (2 + listing.tickets));
  WorkList list{.entries = reinterpret_cast<Work*>(memory) + 1, .count = memory};
  if (samples) list.splits = reinterpret_cast<Range*>(list.entries + listing.capacity);
  if (listing.tickets) list.tickets = reinterpret_cast<int*>(list.splits + samples);
  const ListArgs args{problem, listing, ranges, list, counter};
  const cuda::Launch shape{1, kListThreads, sizeof(Shared)};
  if (listing.splits_keys()) {
    cuda::launch_early<list_work_kernel<list_splits>>(shape, args, context);
  } else if (problem.ranges) {
    cuda::launch_early<list_work_kernel<list_ranged_tiles>>(shape, args, context);
  } else {
    cuda::launch_early<list_work_kernel<list_sequences>>(shape, args, context);
  }
  return list;
}

}  // namespace sdpa_memeff::passes
