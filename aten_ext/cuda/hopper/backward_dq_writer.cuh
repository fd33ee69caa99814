// The two spare warps of the backward kernel that add its tiles of dQ to the sum that all blocks share.
#pragma once

#include "cuda/hopper/backward_writers.cuh"
#include "cuda/ptx/global.cuh"

namespace sdpa_memeff::hopper {

// Where one warp's strip of a dQ tile is summed, and how many of its groups exist.
struct GradQueryStrip {
  float* sum;
  int groups;

  template <class Block>
  SDPA_DEVICE static GradQueryStrip of(const BackwardArgs& args, const BackwardItem& item, int head, int tile,
                                       int warp) {
    const prepare::Strips& sums = args.grad_query_sum;
    const int first_query = tile * Block::kQueryTile + Block::dq_row(warp / 4) + warp % 4 * 16;
    const int first_group = (Block::slice_start(item) + Block::dq_channel(warp / 4)) / 8;
    float* strip =
        prepare::grad_query_strip(sums, args.params.problem, item.sequence, item.batch, head, first_query / 16);
    return {strip + first_group * prepare::Strips::kGroupFloats,
            first_query < item.sequence.queries ? smaller(sums.groups - first_group, Block::kDqChannels / 8) : 0};
  }
};

// Adds every second dQ tile to the sum; a twin takes the others, because the fences between blocks take about as long
// as a visit. Where the consumers add from their registers, waiting for their turn is all that is left to do.
//
// In a relay, the first visitor of a tile clears its sum. The last adds nothing: it fetches the sum for the consumers,
// who write dQ. Each tile has a counter of its progress, for which a visit waits:
//
//                   order of the visits         a visit waits for
//   plain sum       any                         nothing
//   relay           as they draw tickets        the clearing; the last one, for every addition too
//   ordered sum     from the last keys down     the visit before it, with or without a relay
//
// So a block waits only for blocks that are already running.
template <class Block>
class GradQueryWriter {
 public:
  SDPA_DEVICE GradQueryWriter(const BackwardArgs& args, Block& block, int parity)
      : args_(args), block_(block), parity_(parity) {}

  SDPA_DEVICE void run() {
    if (Block::kBulkDq && parity_ == 0) vacate(0);
    follow_items(block_, [&](const BackwardItem& item) {
      for_each_visit(
          args_, item, [&](int head, int tile) { return inspect(item, head, tile); },
          [&](int head, int tile, int found) {
            if (count_ % 2 == parity_) write(item, head, tile, {found});
            ++count_;
          });
    });
  }

 private:
  // A visit's place among those to the same queries, in one word, which is 0 for a tile that is skipped.
  struct Leg {
    int word;

    SDPA_DEVICE static Leg of(bool is_first, bool is_last, int awaited) {
      return {Visit::kVisible | (is_first ? 0 : Visit::kResumed) | (is_last ? 0 : Visit::kContinued) | awaited << 8};
    }
    SDPA_DEVICE bool is_first() const { return !(word & Visit::kResumed); }
    SDPA_DEVICE bool is_last() const { return !(word & Visit::kContinued); }
    SDPA_DEVICE int awaited() const { return static_cast<uint32_t>(word) >> 8; }  // Of the tile's progress.
  };

  SDPA_DEVICE bool relays() const { return Block::relays_dq(args_); }

  // An ordered sum's legs follow from the summaries. Tickets decide the others later.
  SDPA_DEVICE int inspect(const BackwardItem& item, int head, int tile) const {
    const auto visits = [&](int key_tile) { return content_flags(args_, item, head, tile, key_tile); };
    if (!visits(item.key_tile)) return 0;
    if (!args_.plan.ordered_dq) return Visit::kVisible;
    const Range key_tiles = item.sequence.key_tiles_seen_by(tile, Block::kQueryTile, Block::kKeyTile);
    int later = item.key_tile + 1, earlier = item.key_tile - 1;
    while (later < key_tiles.end && !visits(later)) ++later;
    while (relays() && earlier >= key_tiles.begin && !visits(earlier)) --earlier;
    const bool is_first = later == key_tiles.end;
    return Leg::of(is_first, earlier < key_tiles.begin, is_first ? 0 : progress_after(later)).word;
  }

  SDPA_DEVICE int progress_after(int key_tile) const { return args_.plan.most_key_tiles - key_tile; }

  SDPA_DEVICE void write(const BackwardItem& item, int head, int tile, Leg leg) {
    const int64_t row = (item.batch * args_.params.problem.heads + head) * args_.stats.delta.length;
    const int64_t index = row / Block::kQueryTile + tile;
    const int slices = Block::kStreamed ? +args_.plan.slices : 1;
    const bool draws = Block::kCanRelay && args_.stats.tallies;
    int* progress =
        draws ? &args_.stats.tallies[index].steps : args_.grad_query_turns + index * slices + Block::slice_of(item);
    const auto await = [&] {
      if (leg.awaited() && ptx::elect_one()) ptx::acquire_at_least(progress, leg.awaited()), ptx::fence_async_global();
    };

    if constexpr (Block::kBulkDq) {
      if (draws) leg = draw(args_.stats.tallies[index]);
      const Sum sum{GradQueryStrip::of<Block>(args_, item, head, tile, 0).sum,
                    smaller(ceil_div(item.sequence.queries - tile * Block::kQueryTile, 16), Block::kQueryTile / 16)};
      if (relays()) {
        if (leg.is_last()) return await(), finish(sum, leg);
        if (leg.is_first()) clear(sum);
        if (leg.is_first() && draws && ptx::elect_one()) ptx::release_adding(progress, 1);
        wait_until_vacated();
        if (ptx::elect_one()) allow(leg, 0);
      }
      await();
      add(sum);
      if ((draws || args_.plan.ordered_dq) && ptx::elect_one()) {
        // The wait alone is not enough: on an H100, the next block's additions then overtake in a few calls of 1000.
        ptx::bulk_wait<0>();
        ptx::fence_async_global();
        draws ? ptx::release_adding(progress, 1) : ptx::release(progress, progress_after(item.key_tile));
      }
    } else {
      await();
      warp_arrive(block_.dq_allowed[parity_]);
      wait_for_consumers();
      if (ptx::elect_one()) ptx::release(progress, progress_after(item.key_tile));
    }
  }

  // A block draws in the order of its visits. Otherwise two blocks could each wait for the other's next visit.
  SDPA_DEVICE Leg draw(prepare::Tally& tally) const {
    ptx::mbarrier_wait(block_.dq_allowed[1 - parity_], (count_ - 1) / 2 & 1);
    const uint32_t tickets = uniform(tile::lane_index() == 0 ? atomicAdd(&tally.tickets, 1) : 0);
    const int drawn = prepare::Tally::drawn(tickets);
    const bool is_last = drawn + 1 == prepare::Tally::visitors(tickets);
    return Leg::of(drawn == 0, is_last, drawn == 0 ? 0 : is_last ? drawn + 1 : 1);
  }

  // The strips of a tile's sum that exist.
  struct Sum {
    float* first;
    int strips;
  };

  SDPA_DEVICE int count_groups(const Sum& sum) const { return sum.strips * args_.grad_query_sum.groups; }

  // Calls copy(global address, shared address, bytes) for each consumer warp's part.
  template <class Copy>
  SDPA_DEVICE void for_each_part(const Sum& sum, Copy copy) const {
    const int groups = args_.grad_query_sum.groups;
#pragma unroll
    for (int warp = 0; warp < Block::Threads::kConsumerWarps; ++warp) {
      const auto& staged = block_.dq_strips[warp];
      const int strip = Block::dq_row(warp / 4) / 16 + warp % 4, group = Block::dq_channel(warp / 4) / 8;
      if (strip >= sum.strips || group >= groups) continue;
      copy(sum.first + (strip * groups + group) * prepare::Strips::kGroupFloats, ptx::shared_address(staged),
           smaller(groups - group, Block::kDqChannels / 8) * sizeof(staged[0]));
    }
  }

  SDPA_DEVICE void clear(const Sum& sum) const {
    float4* to = reinterpret_cast<float4*>(sum.first) + tile::lane_index();
#pragma unroll 2
    for (int left = count_groups(sum); left > 0; --left, to += 32) *to = make_float4(0, 0, 0, 0);
    ptx::fence_async_global();
    __syncwarp();
  }

  SDPA_DEVICE void add(const Sum& sum) {
    wait_for_consumers();
    if (ptx::elect_one()) {
      ptx::fence_async_shared();  // Here, it also covers the stores that the barrier has shown us.
      for_each_part(
          sum, [](float* global, uint32_t shared, uint32_t bytes) { ptx::bulk_reduce_add(global, shared, bytes); });
      ptx::bulk_commit();
      ptx::bulk_wait_read<0>();
    }
    vacate(1 - parity_);
  }

  // Brings the other blocks' sum to the consumers, unless there were none.
  SDPA_DEVICE void finish(Sum sum, Leg leg) {
    if (leg.is_first()) sum.strips = 0;
    wait_until_vacated();
    if (ptx::elect_one()) {
      allow(leg, count_groups(sum) * prepare::Strips::kGroupFloats * sizeof(float));
      for_each_part(sum, [&](float* global, uint32_t shared, uint32_t bytes) {
        ptx::bulk_load(shared, global, bytes, block_.dq_allowed[parity_]);
      });
    }
    wait_for_consumers();
    vacate(1 - parity_);
  }

  // All visits pass through one buffer. In a relay, the next visit's writer has its say before the consumers get it.
  SDPA_DEVICE void vacate(uint32_t next) { warp_arrive((relays() ? block_.dq_vacated : block_.dq_allowed)[next]); }

  // The consumers go on once so many bytes have arrived.
  SDPA_DEVICE void allow(Leg leg, uint32_t bytes) {
    block_.dq_flags[parity_] = leg.word;
    ptx::mbarrier_arrive_expecting(block_.dq_allowed[parity_], bytes);
  }

  SDPA_DEVICE void wait_until_vacated() { ptx::mbarrier_wait(block_.dq_vacated[parity_], count_ / 2 & 1); }
  SDPA_DEVICE void wait_for_consumers() { ptx::mbarrier_wait(block_.dq_written[parity_], count_ / 2 & 1); }

  const BackwardArgs& args_;
  Block& block_;
  const uint32_t parity_;
  uint32_t count_ = 0;  // Of the block's visits.
};

}  // namespace sdpa_memeff::hopper
