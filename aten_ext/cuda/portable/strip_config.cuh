// A row of a table in plan/portable_variants.h as compile-time constants.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/portable/args.h"
#include "cuda/portable/shared_tile.cuh"
#include "cuda/portable/with_variant.cuh"

namespace sdpa_memeff::portable {

template <const auto& kTable, int kIndex, DType kThisType, bool kCommon>
struct StripConfig {
  static constexpr plan::StripVariant kVariant = kTable[kIndex];
  static constexpr DType kType = kThisType;
  static constexpr plan::Features kFeatures = plan::in_form(kVariant.features, kCommon);
  static constexpr bool kTakesList = kVariant.takes_list(kCommon);
  static constexpr int kWidth = kVariant.width;
  static constexpr int kMostThreads = 32 * kVariant.warps;
  static constexpr int kBlocks = kVariant.blocks;

  // What QueryBlock asks for.
  static constexpr int kRows = kStrip;
  static constexpr int kColumns = kStrip;
  static constexpr int kStrips = 1;
  static constexpr int kShares = 1;
  static constexpr int kSlice = kWidth;
  static constexpr bool kChunked = false;

  using Tile = SharedTile<kType, kStrip, kWidth>;

  // Shared memory starts with strips of Q, K, V or dO, each of which one warp fetches.
  SDPA_DEVICE static unsigned char* buffer(int index) { return ptx::dynamic_shared_memory() + index * Tile::kBytes; }
  SDPA_DEVICE static Tile tile(int index) { return {buffer(index), threadIdx.x % 32}; }
};

// Calls function.template operator()<StripConfig>() for a row of a table.
template <const auto& kTable, class Function>
void with_strip_config(int index, bool common, DType dtype, Function function) {
  with_variant<kTable>(index, dtype, [&]<int kIndex, DType kType>() {
    cuda::with_form<kTable[kIndex].has_common_form()>(
        common, [&]<bool kCommon>() { function.template operator()<StripConfig<kTable, kIndex, kType, kCommon>>(); });
  });
}

}  // namespace sdpa_memeff::portable
