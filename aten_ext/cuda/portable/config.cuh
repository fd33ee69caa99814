// A row of a variant table as compile-time constants.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/portable/args.h"
#include "cuda/portable/with_variant.cuh"
#include "cuda/ptx/global.cuh"

namespace sdpa_memeff::portable {

template <Pass kThisPass, int kIndex, DType kThisType>
struct Config {
  static constexpr Pass kPass = kThisPass;
  static constexpr DType kType = kThisType;
  static constexpr plan::PortableVariant kVariant = plan::variants_of<kPass>()[kIndex];

  static constexpr int kWidth = kVariant.width;
  static constexpr int kRows = kVariant.rows;
  static constexpr int kColumns = kVariant.columns;
  static constexpr int kStrips = kVariant.strips;
  static constexpr int kStages = kVariant.stages;
  static constexpr int kShares = kVariant.shares;
  static constexpr int kSlice = kVariant.slice / (kPass == Pass::forward ? kShares : 1);  // Of one warp.
  static constexpr bool kChunked = kVariant.chunked;
  static constexpr bool kTransposed = plan::is_transposed(kPass);
  static constexpr int kThreads = kVariant.threads();
  static constexpr int kBlocks = kVariant.blocks;
  static constexpr int kBufferBytes = kVariant.buffer_bytes();
  static constexpr int kOperandBytes = kVariant.operand_bytes(kPass);
  static constexpr int kSharedBytes = kVariant.shared_bytes(kPass);

  static constexpr bool has(plan::Features any) { return kVariant.features & any; }

  // Whether the kernel has a loop of its own for plain tiles; see Look.
  static constexpr bool kHasPlainVisits = kType != DType::f32 && !kChunked && kShares == 1;

  // Sums and operands leave so few registers that addresses are better worked out anew than kept. See registers.cuh.
  static constexpr bool kCrowded =
      kChunked || kBlocks > 1 || kType == DType::f32 || (kTransposed && kSlice * kStrips > 64);

  static_assert(kSharedBytes <= kVariant.memory, "a variant must fit every GPU that gets it");
  static_assert(kChunked || kSlice == kWidth, "only a chunked variant slices its result");
};

// Calls function.template operator()<Config>() for a row of the pass's table.
template <Pass kPass, class Function>
void with_config(int index, DType dtype, Function function) {
  with_variant<plan::variants_of<kPass>()>(
      index, dtype, [&]<int kIndex, DType kType>() { function.template operator()<Config<kPass, kIndex, kType>>(); });
}

}  // namespace sdpa_memeff::portable
