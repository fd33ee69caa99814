// The forward kernel's sizes and shared memory.
#pragma once

#include "cuda/hopper/forward_item.cuh"
#include "cuda/hopper/shared_tile.cuh"

namespace sdpa_memeff::hopper {

template <int kVariant, DType kDType, bool kCommon, int kPieceCount = tile::pieces_of(kDType)>
struct ForwardBlock {
  static constexpr plan::ForwardVariant kConfig = plan::kForwardVariants[kVariant];
  static constexpr DType kType = kDType;
  static constexpr plan::Features kFeatures = plan::in_form(kConfig.features, kCommon);
  static constexpr bool kPlain = kConfig.features == plan::kPlain;  // The softmax applies the scale.
  static constexpr int kHeadDim = kConfig.head_dim;
  static constexpr bool kLatent = kConfig.latent;
  static constexpr int kValueDim = kConfig.value_dim / (kLatent ? kConfig.warpgroups : 1);  // Of one warpgroup.
  static constexpr int kWarpgroups = kConfig.warpgroups;
  static constexpr int kQueryTile = kConfig.query_tile();
  static constexpr int kKeyTile = kConfig.key_tile;
  static constexpr int kBlocks = kConfig.blocks;
  static constexpr bool kChunked = kConfig.chunked;
  static constexpr bool kSplitsQueries = kConfig.splits_queries();
  static constexpr bool kCanStageOutput = kConfig.can_stage_output();
  static constexpr int kMaskWords = tile::TileShape{kQueryTile, kKeyTile}.words();
  static constexpr int kPieces = kPieceCount;
  static constexpr bool kInFp16x2 = kPieces == tile::kFp16x2;
  // A tile's scores start before the previous tile's weights meet their values.
  static constexpr bool kValuesLag = kPieces != tile::kBf16x3 && !kChunked && !kLatent;
  static constexpr bool kStagesBias = kConfig.features & plan::feature::bias;

  // bf16x3 pieces make do with the memory that the variant gives to fp16x2 ones.
  static constexpr int that_fit(int stages) { return kPieces == tile::kBf16x3 ? larger(stages * 2 / 3, 1) : stages; }
  static constexpr int kQueryStages = that_fit(kConfig.query_stages);
  static constexpr int kKeyStages = that_fit(kConfig.stages);
  static constexpr int kValueStages = that_fit(kConfig.value_stages);

  using Fp16x2 = ForwardBlock<kVariant, kType, kCommon, kType == DType::f32 ? tile::kFp16x2 : 1>;
  using Threads = Roles<kWarpgroups>;
  // To TMA, an fp32 number that is still whole is two 16-bit columns.
  using QueryTile = SharedTile<kQueryTile, kSplitsQueries ? 2 * kHeadDim : kHeadDim, kSplitsQueries ? 1 : kPieces>;
  using KeyTile = SharedTile<kKeyTile, kHeadDim, kPieces>;
  using ValueTile = SharedTile<kKeyTile, kValueDim, kPieces>;
  using BiasTile = SharedTile<kQueryTile, kKeyTile * size_of(kType) / 2>;  // Half a tile of a wider bias.

  QueryTile queries[kQueryStages];
  KeyTile keys[kKeyStages];
  ValueTile values[kChunked || kLatent ? 0 : kValueStages];
  BiasTile biases[kStagesBias ? kConfig.bias_stages : 0];

  Handover<kKeyTile / 16 + 1> handover[kLatent];  // A tile's weights, and the correction of their rows.
  Visit visits[kKeyStages];                       // Travel with the keys.
  Mailbox<ForwardItem, 3> items;
  Ring<kQueryStages> query_ring;
  Ring<kKeyStages> key_ring;
  Ring<kValueStages> value_ring;
  Ring<kConfig.bias_stages> bias_ring;

  SDPA_DEVICE void clear_unloaded(const ForwardArgs& args) {
    // Where heads share a tile, TMA never writes its last rows. Whatever was left there could vote its warp onto
    // the softmax's slower paths.
    clear_from(queries, args.plan.heads_per_item > 1 ? 0 : args.inputs.query.columns);
    if constexpr (!kChunked) clear_from(keys, args.inputs.key.columns);
    if constexpr (!kChunked && !kLatent) clear_from(values, args.inputs.value.columns);
  }

  SDPA_DEVICE void init(const ForwardArgs&) {
    items.init(1, Threads::kConsumerWarps);
    query_ring.init(1, kQueryTile / 16);
    key_ring.init(1, Threads::kConsumerWarps);
    value_ring.init(1, Threads::kConsumerWarps);
    bias_ring.init(1, Threads::kConsumerWarps);
    if constexpr (kLatent) handover->init();
  }
};

// How many buffers of each ring a role has passed.
struct ForwardCounts {
  uint32_t items = 0;
  uint32_t queries = 0;
  uint32_t keys = 0;
  uint32_t values = 0;
  uint32_t biases = 0;
  uint32_t handovers = 0;
};

}  // namespace sdpa_memeff::hopper
