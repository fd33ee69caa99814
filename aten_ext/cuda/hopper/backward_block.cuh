// The backward kernel's sizes and shared memory.
#pragma once

#include "cuda/hopper/backward_item.cuh"
#include "cuda/hopper/shared_tile.cuh"

namespace sdpa_memeff::hopper {

// Half of a tile's channels, cut where wgmma can start.
constexpr int half_of_channels(int channels) { return channels <= 32 ? 16 : round_up(channels, kBoxColumns) / 2; }

template <int kVariant, DType kDType, bool kCommon, bool kIsLean>
struct BackwardBlock {
  static constexpr plan::BackwardVariant kConfig = plan::kBackwardVariants[kVariant];
  static constexpr DType kType = kDType;
  static constexpr plan::Features kFeatures =
      plan::in_form(kConfig.features, kCommon) & ~(kIsLean ? plan::kNotLean : 0);
  static constexpr bool kPlain = kConfig.features == plan::kPlain;  // The softmax applies the scale.
  static constexpr bool kLean = kIsLean;                            // See HopperBackward::lean.
  static constexpr int kHeadDim = kConfig.head_dim;
  static constexpr int kValueDim = kConfig.value_dim;
  static constexpr int kQueryTile = kConfig.query_tile;
  static constexpr int kKeyTile = kConfig.key_tile;
  static constexpr int kMaskWords = tile::TileShape{kQueryTile, kKeyTile, /*transposed=*/true}.words();
  static constexpr int kPieces = tile::pieces_of(kType);
  static constexpr bool kChunked = kConfig.chunked();
  static constexpr bool kStagesBias = kConfig.stages_bias();
  static constexpr bool kLoadsBias = (kFeatures & plan::feature::bias) && !kStagesBias;  // Straight into registers.
  static constexpr bool kBulkDq = kConfig.bulk_dq;
  static constexpr bool kCanFuseDq = kConfig.can_fuse_dq();

  // One warpgroup's part of each product. See BackwardVariant.
  static constexpr bool kByGradient = kConfig.by_gradient();
  static constexpr bool kWide = kKeyTile == 64 && !kByGradient;
  static constexpr bool kInHalves = kKeyTile == 128 && kHeadDim > 128;
  static constexpr int kScoreQueries = kWide || kInHalves ? kQueryTile / 2 : kQueryTile;
  static constexpr int kChannelHalf = half_of_channels(kHeadDim);
  static constexpr int kDkChannels = kWide ? kChannelHalf : kHeadDim;
  static constexpr int kDvChannels = kWide ? half_of_channels(kValueDim) : kValueDim;
  static constexpr bool kDqByRows = kQueryTile == 128;
  static constexpr int kDqParts = kByGradient ? 4 : 2;
  static constexpr int kDqChannels = kDqByRows ? kHeadDim : 2 * kChannelHalf / kDqParts;
  static_assert(!kWide || kQueryTile == 64, "the wide form splits 64 queries");
  static_assert(!kByGradient || (kQueryTile == 64 && !kBulkDq && kValueDim == kHeadDim), "there is one such form");
  static_assert(!kInHalves || (kPlain && kQueryTile == 64), "halves have no room for a bias");
  static_assert(!kLean || (!kWide && !kInHalves && kConfig.score_stages > 1), "the lean form has one schedule");
  static_assert(!kChunked || (kWide && !kBulkDq && kValueDim == kHeadDim), "a chunked variant has one form");

  // What the consumers leave.
  static constexpr bool kCrowded = kQueryTile == 128 || kHeadDim >= (kPieces > 1 ? 48 : 128);
  static constexpr int kProducerRegisters = kCrowded && !kChunked ? 24 : 40;

  using Threads = Roles<kByGradient ? 3 : 2>;
  using QueryTile = SharedTile<kQueryTile, 2 * kChannelHalf, kPieces>;
  using KeyTile = SharedTile<kKeyTile, 2 * kChannelHalf, kPieces>;
  using ValueTile = SharedTile<kKeyTile, kValueDim, kPieces>;
  using GradTile = SharedTile<kQueryTile, kValueDim, kPieces>;
  using Chunk = SharedTile<64, kBoxColumns, kPieces>;
  using ScoreTile = SharedTile<kQueryTile, kKeyTile, kPieces>;
  using BiasTile = SharedTile<kQueryTile, kKeyTile>;

  struct alignas(16) Stats {
    float logsumexp[kQueryTile];
    float delta[kQueryTile];
    float lse_low[kPlain ? 0 : kQueryTile];
  };

  KeyTile keys[kChunked ? 0 : kConfig.key_stages];
  ValueTile values[kChunked ? 0 : kConfig.key_stages];
  QueryTile queries[kChunked ? 0 : kConfig.query_stages];
  GradTile grads[kChunked ? 0 : kConfig.grad_stages];
  Chunk chunks[kConfig.chunk_stages][2];   // Both operands of a product, or each warpgroup's right one.
  ScoreTile scores[kConfig.score_stages];  // dS, and in the wide form P before it.
  BiasTile biases[kStagesBias ? kConfig.query_stages : 0];
  float4 dq_strips[kBulkDq ? Threads::kConsumerWarps : 0][kDqChannels / 8][32];

  Handover<kQueryTile / 8> handover[kByGradient];  // P.

  Stats stats[kConfig.query_stages];  // These two and the biases travel with the queries.
  Visit visits[kConfig.query_stages];
  Visit scored_visits[kByGradient ? kConfig.score_stages : 0];  // Travel with dS.
  Mailbox<BackwardItem, 3> items;
  Ring<kConfig.key_stages> key_ring;
  Ring<kConfig.query_stages> query_ring;
  Ring<kConfig.grad_stages> grad_ring;
  Ring<kChunked ? kConfig.chunk_stages : 1> chunk_ring;
  Ring<kConfig.score_stages> score_ring;  // In the lean form, only for the bias writer.

  // For even and for odd visits; see GradQueryWriter.
  ptx::MBarrier dq_allowed[2];  // The consumers may go ahead with dQ.
  ptx::MBarrier dq_written[2];  // They have.
  ptx::MBarrier dq_vacated[2];  // If fused: the visit before has finished with dq_strips.
  int dq_flags[2];              // If fused: whether the sum is resumed from dq_strips, and whether it is continued.

  // The buffers have no room for an fp32 bias, which goes straight between global memory and registers.
  SDPA_DEVICE static bool stages_bias(const BackwardArgs& args) {
    return kStagesBias && problem_of<BackwardBlock>(args).bias.dtype == kType;
  }
  SDPA_DEVICE static bool fuses_dq(const BackwardArgs& args) { return kCanFuseDq && plan::is_fused(args.plan.dq); }

  // Which of the spare warps have work.
  SDPA_DEVICE static bool has_dq_writers(const BackwardArgs& args) {
    return kBulkDq ? plan::is_shared(args.plan.dq) : plan::is_ordered(args.plan.dq);
  }
  SDPA_DEVICE static bool has_bias_writer(const BackwardArgs& args) {
    const plan::BiasGradMode mode = args.plan.bias_grad;
    return stages_bias(args) && (mode == plan::BiasGradMode::stored || mode == plan::BiasGradMode::reduced);
  }

  SDPA_DEVICE void clear_unloaded(const BackwardArgs& args) {
    if constexpr (!kChunked) {
      clear_from(keys, args.inputs.key.columns);
      clear_from(values, args.inputs.value.columns);
      clear_from(queries, args.inputs.query.columns);
      clear_from(grads, args.grad_out.columns);
    }
  }

  SDPA_DEVICE void init(const BackwardArgs& args) {
    constexpr int kScoreWarps = 2 * kWarpgroupWarps;  // That make S or dP.
    items.init(1, Threads::kConsumerWarps + 2 * has_dq_writers(args) + has_bias_writer(args));
    key_ring.init(1, Threads::kConsumerWarps);
    query_ring.init(1, kScoreWarps);
    grad_ring.init(1, kScoreWarps);
    if constexpr (kChunked) chunk_ring.init(1, kScoreWarps);
    if constexpr (kByGradient) {
      handover->init();
      score_ring.init(kWarpgroupWarps, kWarpgroupWarps);
    } else {
      score_ring.init(kScoreWarps * (kInHalves ? 2 : 1), kLean ? 1 : kScoreWarps + has_bias_writer(args));
    }
    for (int writer = 0; writer < 2; ++writer) {
      ptx::mbarrier_init(dq_vacated[writer], 1);
      ptx::mbarrier_init(dq_allowed[writer], 1);
      ptx::mbarrier_init(dq_written[writer], kDqParts * kWarpgroupWarps);
    }
  }

  SDPA_DEVICE static Range key_tiles(const BackwardArgs& args, const BackwardItem& item, int query_tile) {
    return summaries_of<BackwardBlock>(args).key_tiles(item.sequence, item.batch, query_tile, {kQueryTile, kKeyTile});
  }

  SDPA_DEVICE static int slice_of(const BackwardItem& item) { return kChunked ? item.slice : 0; }
  SDPA_DEVICE static int slice_start(const BackwardItem& item) { return slice_of(item) * kHeadDim; }

  // Where a part of a dQ tile starts. With two parts, each warpgroup makes one.
  SDPA_DEVICE static int dq_row(int part) { return kDqByRows ? part * 64 : 0; }
  SDPA_DEVICE static int dq_channel(int part) { return kDqByRows ? 0 : part * kDqChannels; }

  // The wide form sends P through the ring of score tiles too, before each dS.
  SDPA_DEVICE static uint32_t count_of_ds(uint32_t visit) { return kWide ? 2 * visit + 1 : visit; }
};

// This lane's part in moving a 16x16 block of scores between registers, where its rows are keys, and a [query, key]
// tile.
template <class Tile>
SDPA_DEVICE uint32_t transposing_address(const Tile& tile, int first_key, int first_query, int piece = 0,
                                         bool one_row = false) {
  const int lane = tile::lane_index(), query = first_query + lane / 16 * 8 + lane % 8;
  return tile.address(one_row ? 0 : query, first_key + (lane & 8), piece);
}

// How many buffers of each ring a role has passed.
struct BackwardCounts {
  uint32_t items = 0;
  uint32_t keys = 0;
  uint32_t queries = 0;  // And output gradients.
  uint32_t chunks = 0;
};

}  // namespace sdpa_memeff::hopper
