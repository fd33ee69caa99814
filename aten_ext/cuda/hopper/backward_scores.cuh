// What a backward consumer warp does to its strip of scores between the products: from S to P, and from dP to dS.
#pragma once

#include "cuda/hopper/backward_epilogue.cuh"
#include "cuda/hopper/product.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/tile/dropout.cuh"
#include "cuda/tile/score.cuh"
#include "cuda/tile/softmax.cuh"

namespace sdpa_memeff::hopper {

// One number for each query of a strip, from shared memory: the first kEarly groups of 8 at once, the rest on use.
template <int kQueries, int kEarly>
class StatsOfColumns {
 public:
  SDPA_DEVICE explicit StatsOfColumns(const float* stats)
      : pairs_(reinterpret_cast<const float2*>(stats + tile::lane_column())) {
#pragma unroll
    for (int group = 0; group < kEarly; ++group) early_[group] = pairs_[4 * group];
  }

  // Calls apply(i, its query's number) for each element i of the strip.
  template <class Apply>
  SDPA_DEVICE void for_each(Apply apply) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float2 pair = group < kEarly ? early_[group] : pairs_[4 * group];
#pragma unroll
      for (int i = 0; i < 4; ++i) apply(4 * group + i, i % 2 ? pair.y : pair.x);
    }
  }

 private:
  static constexpr int kGroups = kQueries / 8;

  const float2* pairs_;
  float2 early_[kEarly];
};

template <class Block>
class ScoreGrad {
  static constexpr DType kType = Block::kType;
  static constexpr bool kWide = Block::kWide;
  static constexpr int kQueries = Block::kScoreQueries;

 public:
  using Scores = tile::Accumulator<kQueries>;
  using Operand = tile::Operand<kType, kQueries>;
  using Bits = tile::ScoreBits<kQueries>;
  using CapDerivative = tile::CapDerivative<kType, kQueries>;
  // As much early as the registers allow.
  static constexpr int kEarlyIfGeneral = Block::kFeatures & plan::feature::score_function ? 1 : 2;
  static constexpr int kEarlyGroups = Block::kHeadDim < 128 && kQueries == 64 ? 8
                                      : !Block::kPlain && !Block::kLoadsBias  ? kEarlyIfGeneral
                                                                              : 4;
  using Logsumexps = StatsOfColumns<kQueries, kType == DType::f32 ? 1 : kEarlyGroups>;
  using QueryStats = StatsOfColumns<kQueries, kType == DType::f32 || kQueries == 128 ? 1 : 2>;

  SDPA_DEVICE ScoreGrad(const BackwardArgs& args, Block& block, int warp, int half = 0)
      : args_(args), block_(block), warp_(warp), half_(kWide ? warp / 4 : half) {}

  // Where this warp's strip of scores starts in the tile.
  SDPA_DEVICE int first_key() const { return 16 * (kWide ? warp_ % 4 : warp_); }
  SDPA_DEVICE int first_query() const { return half_ * kQueries; }

  SDPA_DEVICE StripPlace place_of(const BackwardItem& item, const Visit& visit) const {
    return {item.batch, visit.head, item.key_tile * Block::kKeyTile + first_key(),
            visit.tile * Block::kQueryTile + first_query()};
  }

  SDPA_DEVICE Bits find_kept(const BackwardItem& item, const Visit& visit) const {
    if (!problem().dropout) return {};
    const StripPlace place = place_of(item, visit);
    return tile::kept_transposed<kQueries>(problem().dropout, place.batch * problem().heads + place.head,
                                           place.first_query, place.first_key);
  }

  // For a variant that does not stage it. Best called long before weigh().
  SDPA_DEVICE Scores load_bias(const BackwardItem& item, const Visit& visit) const {
    Scores to{};
    if (Block::kLoadsBias && has_any(visit.flags, Visit::kBiased)) {
      read_global_bias(item, visit, [&](int i, float bias) { to[i] = bias; });
    }
    return to;
  }

  // Waits for K Q^T and turns it into P.
  SDPA_DEVICE CapDerivative weigh(const BackwardItem& item, const Visit& visit, int flags, int stage,
                                  const Logsumexps& logsumexp, const Scores& bias, Scores& scores) const {
    const bool hides = has_any(flags, Visit::kHides), biased = has_any(flags, Visit::kBiased);
    Bits visible;
    if (hides) visible = find_visible(item, visit);
    const ScoreMod mod = problem().score;
    CapDerivative derivative;

    finish<Block::kByGradient ? 0 : 1>(scores);  // Where a warpgroup makes both, dP may still be running.
    if constexpr (Block::kPlain) {
      const float scale = mod.scale, to_log2 = scale * kLog2e;
      if (has_any(flags, Visit::kHides | Visit::kLargeLse)) {  // One branch for most tiles to skip.
        if (hides) visible.select(scores, -INFINITY);
        if (has_any(flags, Visit::kLargeLse)) subtract_withheld_lse(item, visit, stage, scale, scores);
      }
      logsumexp.for_each([&](int i, float log2_sum) { scores[i] = ptx::exp2(fmaf(scores[i], to_log2, -log2_sum)); });
    } else {
      const auto read_bias = [&](auto use) {
        if constexpr (Block::kLoadsBias) {
          tile::reader_of(bias)(use);
        } else if constexpr (Block::kStagesBias) {
          Block::stages_bias(args_) ? read_staged_bias(stage, use) : read_global_bias(item, visit, use);
        }
      };
      derivative = tile::to_scores<kType>(scores, mod, Block::kLoadsBias || (Block::kStagesBias && biased), read_bias,
                                          [&] { return find_alibi(item, visit); });
      if (hides) visible.select(scores, -INFINITY);
      // Subtracting first keeps finfo.min from overflowing.
      logsumexp.for_each([&](int i, float log_sum) { scores[i] = (scores[i] - log_sum) * kLog2e; });
      if (has_any(flags, Visit::kLargeLse)) {
        QueryStats(block_.stats[stage].lse_low + first_query()).for_each([&](int i, float lse_low) {
          scores[i] -= lse_low;
        });
      }
#pragma unroll
      for (int i = 0; i < scores.kCount; ++i) scores[i] = tile::probability(scores[i]);
    }
    return derivative;
  }

  // To dS, or to its factor P.
  SDPA_DEVICE void apply(const CapDerivative& derivative, Scores& strip) const {
    derivative.apply(strip, problem().score);
  }

  // The scale of the kept weights is applied once, to dV.
  SDPA_DEVICE void drop(const Scores& weights, const Bits& kept, Operand& operand) const {
    if (problem().dropout) {
      Scores survivors = weights;
      kept.select(survivors, 0.f);
      operand.assign(survivors);
    } else {
      operand.assign(weights);
    }
  }

  // Turns dP into dS.
  SDPA_DEVICE void to_score_grads(const Scores& weights, const Bits& kept, const QueryStats& deltas,
                                  Scores& grads) const {
    subtract_delta(kept, deltas, grads);
    grads.scale_each(weights);
  }

  // The same but for the factor P.
  SDPA_DEVICE void subtract_delta(const Bits& kept, const QueryStats& deltas, Scores& grads) const {
    if (problem().dropout) {
      grads.scale(problem().dropout.keep_scale);
      kept.select(grads, 0.f);
    }
    deltas.for_each([&](int i, float delta) { grads[i] -= delta; });
  }

  // Puts this warp's strip into a score tile.
  SDPA_DEVICE void write(const typename Block::ScoreTile& to, const Operand& strip) const {
#pragma unroll
    for (int piece = 0; piece < Block::kPieces; ++piece) {
#pragma unroll
      for (int block = 0; block < kQueries / 16; ++block) {
        ptx::store_matrices_transposed(block_address(to, block, piece), strip.blocks[piece][block]);
      }
    }
  }

  // The same through the ring, for both warpgroups to multiply.
  SDPA_DEVICE void share(uint32_t count, const Operand& strip) const {
    const int stage = block_.score_ring.wait_empty(count);
    write(block_.scores[stage], strip);
    ptx::fence_async_shared();
    warp_arrive(block_.score_ring.full[stage]);
  }

 private:
  SDPA_DEVICE Problem problem() const { return problem_of<Block>(args_); }

  // The score is rounded as the row's maximum was, so that a key which dominates its row gets a weight of exactly 1.
  // Only such rows need the cap of tile::probability().
  SDPA_DEVICE void subtract_withheld_lse(const BackwardItem& item, const Visit& visit, int stage, float scale,
                                         Scores& scores) const {
    const int column = first_query() + tile::fresh_lane_index() % 4 * 2;
    const float* given = block_.stats[stage].logsumexp + column;
    const float* saved = args_.params.logsumexp.row(item.batch, visit.head, item.sequence.query_start) +
                         visit.tile * Block::kQueryTile + column;
    const float inverse = reciprocal(scale);
#pragma unroll
    for (int i = 0; i < scores.kCount; ++i) {
      const int at = tile::column_of(i);
      if (given[at] == passes::kWithheldLse)
        scores[i] = ptx::min_or_nan(__fmul_rn(scores[i], scale) - saved[at], 0.f) * inverse;
    }
  }

  SDPA_DEVICE Bits find_visible(const BackwardItem& item, const Visit& visit) const {
    Bits visible;
    if (visit.flags & Visit::kMasked) {
      const uint32_t* bits = args_.inputs.summaries.mask.bits + int64_t{visit.mask_tile} * Block::kMaskWords;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        visible.keep_summary(half, bits, first_key() + tile::lane_row() + 8 * half);
        visible.rows[half] >>= first_query() / 4;
      }
    }
    if (visit.flags & Visit::kEdge) {
      const StripPlace place = place_of(item, visit);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int key = place.first_key + tile::lane_row() + 8 * half;
        visible.keep_range(half, key < item.sequence.keys ? item.sequence.queries_seeing(key) : Range{0, 0},
                           place.first_query);
      }
    }
    if (problem().ranges && has_any(visit.flags, Visit::kRanged)) {
      const StripPlace place = place_of(item, visit);
      visible.keep_ranges_of_columns(problem().ranges, place.batch, place.first_query, problem().queries,
                                     place.first_key);
    }
    return visible;
  }

  SDPA_DEVICE tile::Alibi find_alibi(const BackwardItem& item, const Visit& visit) const {
    const StripPlace place = place_of(item, visit);
    const int key = place.first_key + tile::fresh_lane_index() / 4;
    return tile::Alibi::of<true>(problem().score, item.sequence, place.batch, {place.head, place.head}, {key, key + 8},
                                 place.first_query);
  }

  // From the arguments themselves: with problem()'s copy of the view, the widest form spills in its main loop.
  template <class Use>
  SDPA_DEVICE void read_global_bias(const BackwardItem& item, const Visit& visit, Use use) const {
    for_each_score<Block, kQueries>(args_.params.problem.bias, item.sequence, place_of(item, visit),
                                    [&]<DType kBiasType>(int i, const tile::Element<kBiasType>* at, bool exists) {
                                      use(i, exists ? tile::load_element<kBiasType>(at) : 0.f);
                                    });
  }

  // Of one 16x16 block of the strip.
  template <class Tile>
  SDPA_DEVICE uint32_t block_address(const Tile& tile, int block, int piece, bool one_row = false) const {
    return transposing_address(tile, first_key(), first_query() + 16 * block, piece, one_row);
  }

  template <class Use>
  SDPA_DEVICE void read_staged_bias(int stage, Use use) const {
#pragma unroll
    for (int block = 0; block < kQueries / 16; ++block) {
      uint32_t pairs[4];
      ptx::load_matrices_transposed(pairs,
                                    block_address(block_.biases[stage], block, 0, problem().bias.query_stride == 0));
      tile::read_bias_block<kType>(block, pairs, use);
    }
  }

  const BackwardArgs& args_;
  Block& block_;
  const int warp_;
  const int half_;  // Of the queries.
};

}  // namespace sdpa_memeff::hopper
