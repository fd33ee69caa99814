// How the forward kernel's producer warp brings a tile of K or V from a paged cache.
#pragma once

#include "cuda/hopper/forward_item.cuh"
#include "cuda/hopper/shared_tile.cuh"
#include "cuda/tile/pages.cuh"

namespace sdpa_memeff::hopper {

// The whole warp makes each call. TMA takes a tile whose slots are all in use, a box for each lane. Any other is
// gathered row by row, because what an unused slot holds, or which page it would be in, must not matter.
template <class Tile, int kRows>
class PagedTile {
 public:
  // Best made before the wait for a buffer, which then hides the look at the table.
  SDPA_DEVICE PagedTile(const ForwardArgs& args, const ForwardItem& item, int tile)
      : args_(args), item_(item), first_key_(tile * kRows) {
    const bool in_use = args.plan.page_box && used().begin <= first_key_ && first_key_ + kRows <= used().end;
    if (in_use && first_row() < kRows) slot_ = find(first_row());
    by_boxes_ = __all_sync(tile::kAllLanes, in_use && slot_.page >= 0);
  }

  // Completes the buffer's barrier, sooner or later.
  SDPA_DEVICE void load(Tile& to, ptx::MBarrier& full, const TensorMap& map, const RowView& view, int first_channel,
                        int channels) const {
    if (by_boxes_) {
      if (ptx::elect_one()) ptx::mbarrier_arrive_expecting(full, Tile::load_bytes(map, first_channel));
      __syncwarp();
#pragma unroll 1
      for (int row = 0, lane = 0; row < kRows; row += args_.plan.page_box, ++lane) {
        const int page = __shfl_sync(tile::kAllLanes, slot_.page, lane);
        const int in_page = __shfl_sync(tile::kAllLanes, slot_.row, lane);
        if (ptx::elect_one()) to.load(map, {map.origin(page), item_.key_head, in_page, first_channel}, full, row);
      }
    } else {
      gather(to, view, first_channel, channels);
      ptx::wait_for_copies();
      ptx::fence_async_shared();
      warp_arrive(full);
    }
  }

 private:
  SDPA_DEVICE Range used() const { return item_.sequence.keys_seen_by_any({0, item_.sequence.queries}); }
  SDPA_DEVICE int first_row() const { return tile::lane_index() * args_.plan.page_box; }

  SDPA_DEVICE Pages::Slot find(int row) const {
    return args_.params.problem.pages.find(item_.batch, item_.sequence.key_start + first_key_ + row);
  }

  // The lanes look up 32 rows at a time, and then eight of them take a row.
  SDPA_DEVICE void gather(Tile& to, const RowView& view, int first_channel, int channels) const {
    const int lane = tile::lane_index();
    Pages::Slot found{};
#pragma unroll 1
    for (int first = 0; first < kRows; first += 4) {
      if (first % 32 == 0) found = used().contains(first_key_ + first + lane) ? find(first + lane) : Pages::Slot{};
      const int row = first + lane / 8;
      const Pages::Slot slot{__shfl_sync(tile::kAllLanes, found.page, row % 32),
                             __shfl_sync(tile::kAllLanes, found.row, row % 32)};
      const bool in_use = used().contains(first_key_ + row);
      const uint16_t* from = view.row<uint16_t>(slot.page, item_.key_head, slot.row) + first_channel;
#pragma unroll 1
      for (int column = lane % 8 * 8; column < Tile::kWidth; column += kBoxColumns) {
        tile::copy_from_slot(to.bytes + Tile::offset(row, column), from + column, slot,
                             in_use && first_channel + column < channels);
      }
    }
  }

  const ForwardArgs& args_;
  const ForwardItem& item_;
  const int first_key_;
  Pages::Slot slot_{};  // Of this lane's box.
  bool by_boxes_;
};

}  // namespace sdpa_memeff::hopper
