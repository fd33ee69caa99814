// The two spare warps of the backward kernel that add its tiles of dQ to the sum that all blocks share.
//
// Each takes every second visit, because the fences between blocks take about as long as a visit. Every tile of dQ has
// a semaphore, whose progress a visit waits for:
//
//   DqMode           order of the visits        a visit waits for
//   reduce           any                        nothing
//   reduce_ordered   from the first keys up     the visit before it
//   fused            as they arrive             the first one's clearing; the last one, for every addition too
//   fused_ordered    from the first keys up     the visit before it
//
// So a block waits only for blocks that are already running.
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
    const passes::GradAccum& sums = args.grad_query_sum;
    const int first_query = tile * Block::kQueryTile + Block::dq_row(warp / 4) + warp % 4 * 16;
    const int first_group = (Block::slice_start(item) + Block::dq_channel(warp / 4)) / 8;
    float* strip =
        passes::grad_query_strip(sums, args.params.problem, item.sequence, item.batch, head, first_query / 16);
    return {strip + first_group * passes::GradAccum::kGroupFloats,
            first_query < item.sequence.queries ? smaller(sums.groups - first_group, Block::kDqChannels / 8) : 0};
  }
};

// A visit's position among those to the same queries. It is one word, so that a lane can pass it to its warp.
struct Position {
  int word;  // 0 for a tile that is skipped.

  SDPA_DEVICE static Position of(bool is_first, bool is_last, int awaited) {
    return {Visit::kVisible | (is_first ? 0 : Visit::kResumed) | (is_last ? 0 : Visit::kContinued) | awaited << 8};
  }
  SDPA_DEVICE bool is_first() const { return !(word & Visit::kResumed); }
  SDPA_DEVICE bool is_last() const { return !(word & Visit::kContinued); }
  SDPA_DEVICE int awaited() const { return static_cast<uint32_t>(word) >> 8; }  // Of the semaphore's progress.
};

template <class Block>
class GradQueryWriter {
  using DqMode = plan::DqMode;
  using Semaphore = passes::DqSemaphore;

 public:
  SDPA_DEVICE GradQueryWriter(const BackwardArgs& args, Block& block, int parity)
      : args_(args), block_(block), parity_(parity) {}

  SDPA_DEVICE void run() {
    if (Block::kBulkDq && parity_ == 0) hand_buffer_to(0);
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
  // The strips of a tile's sum that exist.
  struct Sum {
    float* first;
    int strips;
  };

  SDPA_DEVICE bool is_fused() const { return Block::fuses_dq(args_); }

  // In an ordered sum, positions follow from the summaries.
  SDPA_DEVICE int inspect(const BackwardItem& item, int head, int tile) const {
    const auto visits = [&](int key_tile) { return content_flags<Block>(args_, item.batch, head, tile, key_tile); };
    if (!visits(item.key_tile)) return 0;
    if (!plan::is_ordered(args_.plan.dq)) return Visit::kVisible;
    const Range key_tiles = Block::key_tiles(args_, item, tile);
    int earlier = item.key_tile - 1;
    while (earlier >= key_tiles.begin && !visits(earlier)) --earlier;
    int later = item.key_tile + 1;
    while (is_fused() && later < key_tiles.end && !visits(later)) ++later;
    const bool is_first = earlier < key_tiles.begin;
    return Position::of(is_first, later == key_tiles.end, is_first ? 0 : progress_after(earlier)).word;
  }

  SDPA_DEVICE static int progress_after(int key_tile) { return key_tile + 1; }

  SDPA_DEVICE void write(const BackwardItem& item, int head, int tile, Position position) {
    const int64_t row = args_.stats.delta.offset(item.batch, head, item.sequence.query_start);
    const int slices = Block::kChunked ? +args_.plan.slices : 1;
    Semaphore* semaphore = args_.dq_semaphores + (row / Block::kQueryTile + tile) * slices + Block::slice_of(item);

    if constexpr (!Block::kBulkDq) {
      order_the_consumers(*semaphore, position, item.key_tile);
    } else {
      const Sum sum{GradQueryStrip::of<Block>(args_, item, head, tile, 0).sum,
                    smaller(ceil_div(item.sequence.queries - tile * Block::kQueryTile, 16), Block::kQueryTile / 16)};
      if (args_.plan.dq == DqMode::reduce) {
        add(sum);
      } else if (!is_fused()) {
        add_in_order(sum, *semaphore, position, item.key_tile);
      } else if (args_.plan.dq == DqMode::fused) {
        fuse_on_arrival(sum, *semaphore);
      } else {
        fuse_in_order(sum, *semaphore, position, item.key_tile);
      }
    }
  }

  // ---- The protocols between blocks

  // reduce_ordered, where the consumers add from their registers.
  SDPA_DEVICE void order_the_consumers(Semaphore& semaphore, Position position, int key_tile) {
    await(semaphore, position);
    warp_arrive(block_.dq_allowed[parity_]);
    wait_for_consumers();
    if (ptx::elect_one()) ptx::release(&semaphore.progress, progress_after(key_tile));
  }

  // reduce_ordered.
  SDPA_DEVICE void add_in_order(const Sum& sum, Semaphore& semaphore, Position position, int key_tile) {
    await(semaphore, position);
    add(sum);
    if (!ptx::elect_one()) return;
    complete_additions();
    ptx::release(&semaphore.progress, progress_after(key_tile));
  }

  SDPA_DEVICE void fuse_in_order(const Sum& sum, Semaphore& semaphore, Position position, int key_tile) {
    if (position.is_last()) {
      await(semaphore, position);
      fetch(sum, position);
      return;
    }
    if (position.is_first()) clear(sum);
    admit_consumers(position);
    add_in_order(sum, semaphore, position, key_tile);
  }

  // The progress counts the clearing, and then each addition.
  SDPA_DEVICE void fuse_on_arrival(const Sum& sum, Semaphore& semaphore) {
    const Position position = arrive(semaphore);
    if (position.is_last()) {
      await(semaphore, position);
      fetch(sum, position);
      return;
    }
    if (position.is_first()) {
      clear(sum);
      if (ptx::elect_one()) ptx::release_adding(&semaphore.progress, 1);
    }
    admit_consumers(position);
    await(semaphore, position);
    add(sum);
    if (!ptx::elect_one()) return;
    complete_additions();
    ptx::release_adding(&semaphore.progress, 1);
  }

  // ---- Their steps

  // A block arrives in the order of its visits. Otherwise two blocks could each wait for the other's next visit.
  SDPA_DEVICE Position arrive(Semaphore& semaphore) const {
    ptx::mbarrier_wait(block_.dq_allowed[1 - parity_], (count_ - 1) / 2 & 1);
    const uint32_t arrivals = uniform(tile::lane_index() == 0 ? atomicAdd(&semaphore.arrivals, 1) : 0);
    const int earlier = Semaphore::arrived(arrivals);
    const bool is_last = earlier + 1 == Semaphore::expected(arrivals);
    const int awaited = is_last ? 1 + earlier : 1;
    return Position::of(earlier == 0, is_last, earlier == 0 ? 0 : awaited);
  }

  SDPA_DEVICE static void await(const Semaphore& semaphore, Position position) {
    if (position.awaited() == 0 || !ptx::elect_one()) return;
    ptx::acquire_at_least(&semaphore.progress, position.awaited());
    ptx::fence_async_global();
  }

  // The wait alone is not enough: on an H100, the next block's additions then overtake in a few calls of 1000.
  SDPA_DEVICE static void complete_additions() {
    ptx::bulk_wait<0>();
    ptx::fence_async_global();
  }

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
      copy(sum.first + (strip * groups + group) * passes::GradAccum::kGroupFloats, ptx::shared_address(staged),
           smaller(groups - group, Block::kDqChannels / 8) * sizeof(staged[0]));
    }
  }

  SDPA_DEVICE void clear(const Sum& sum) const {
    float4* to = reinterpret_cast<float4*>(sum.first) + tile::lane_index();
#pragma unroll 2
    for (int group = 0; group < count_groups(sum); ++group) to[32 * group] = make_float4(0, 0, 0, 0);
    ptx::fence_async_global();
    __syncwarp();
  }

  // Adds what the consumers put in dq_strips.
  SDPA_DEVICE void add(const Sum& sum) {
    wait_for_consumers();
    if (ptx::elect_one()) {
      ptx::fence_async_shared();  // Here, it also covers the stores that the barrier has shown us.
      for_each_part(
          sum, [](float* global, uint32_t shared, uint32_t bytes) { ptx::bulk_reduce_add(global, shared, bytes); });
      ptx::bulk_commit();
      ptx::bulk_wait_read<0>();
    }
    hand_buffer_to(1 - parity_);
  }

  // Brings the other blocks' sum, if there were any, to the consumers, who add their share and write dQ.
  SDPA_DEVICE void fetch(Sum sum, Position position) {
    if (position.is_first()) sum.strips = 0;
    admit_consumers(position, count_groups(sum) * passes::GradAccum::kGroupFloats * sizeof(float));
    if (ptx::elect_one()) {
      for_each_part(sum, [&](float* global, uint32_t shared, uint32_t bytes) {
        ptx::bulk_load(shared, global, bytes, block_.dq_allowed[parity_]);
      });
    }
    wait_for_consumers();
    hand_buffer_to(1 - parity_);
  }

  // All visits pass through one buffer. If fused, it goes to the next visit's writer, who then admits the consumers.
  SDPA_DEVICE void hand_buffer_to(uint32_t next) {
    warp_arrive((is_fused() ? block_.dq_vacated : block_.dq_allowed)[next]);
  }

  // They go on once so many bytes have arrived.
  SDPA_DEVICE void admit_consumers(Position position, uint32_t bytes = 0) {
    ptx::mbarrier_wait(block_.dq_vacated[parity_], count_ / 2 & 1);
    if (!ptx::elect_one()) return;
    block_.dq_flags[parity_] = position.word;
    ptx::mbarrier_arrive_expecting(block_.dq_allowed[parity_], bytes);
  }

  SDPA_DEVICE void wait_for_consumers() { ptx::mbarrier_wait(block_.dq_written[parity_], count_ / 2 & 1); }

  const BackwardArgs& args_;
  Block& block_;
  const uint32_t parity_;
  uint32_t count_ = 0;  // Of the block's visits.
};

}  // namespace sdpa_memeff::hopper
