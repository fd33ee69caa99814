// The backward pass in one kernel. A block owns a tile of keys, and walks over the queries of every head that reads
// them. A visit has two halves, with a barrier before each:
//
//   each warp for its keys      S = K Q^T     dP = V dO^T     dV += P dO     dK += dS Q
//   each for a part of dQ       dQ += dS^T K, added to a sum that all blocks share
//
// dS passes between the halves through shared memory. For wide heads a warp's registers hold only one of dK and dV, so
// the warps work in pairs: one computes S and dV, and passes P to the other, which computes dP and dK.
#include "cuda/portable/config.cuh"
#include "cuda/portable/key_block.cuh"
#include "cuda/portable/square.cuh"

namespace sdpa_memeff::portable {
namespace {

// Adds a warp's accumulator to the first `groups` groups of a strip of a passes::GradAccum.
template <int kColumns>
SDPA_DEVICE void reduce_strip(float* strip, int groups, const tile::Accumulator<kColumns>& from) {
  uint32_t lane = tile::lane_index();
  ptx::pin(lane);  // Or the compiler works out each address apart.
  strip += lane;
#pragma unroll
  for (int first = 0; first < from.kCount; first += 8) {  // Groups come in pairs.
    if (first / 4 >= groups) break;
#pragma unroll
    for (int i = first; i < first + 8; ++i) ptx::reduce_add(strip + 32 * i, from[i]);
  }
}

template <class C>
class BackwardBlock {
  static constexpr DType kType = C::kType;
  static constexpr int kWarps = C::kThreads / 32;
  static constexpr bool kInPairs = C::kShares == 2;
  static constexpr int kKeyStrips = C::kRows / kStrip, kQueryStrips = C::kColumns / kStrip;

  // A warp's part of a tile of dQ, as square as it can be.
  static constexpr int kDqElements = C::kColumns * C::kWidth / kWarps;
  static constexpr int kDqChannels = smaller(kDqElements / kStrip, 32);
  static constexpr int kDqStrips = kDqElements / kDqChannels / kStrip;

  using Scores = Strips<C, C::kColumns>;
  using KeyTile = SharedTile<kType, C::kRows, C::kWidth>;
  using ColumnTile = SharedTile<kType, C::kColumns, C::kWidth>;
  using BiasTile = SharedTile<kType, C::kColumns, C::kRows>;

 public:
  SDPA_DEVICE BackwardBlock(const BackwardArgs& args, const KeyBlock<C>& block)
      : args_(args), problem_(args.scoring.problem), block_(block) {}

  SDPA_DEVICE void run() {
    auto walk = block_.walk(args_.scoring, args_.grid.splits);
    if (!kInPairs && !block_.warp_has_rows()) share(Scores{}, 0);  // Once and for all.
    Visit<int> visit = walk.template next<C::kHasPlainVisits>();
    if (visit) {
      keys().template copy_from<C::kThreads>(block_.own_rows(problem_.key, problem_.head_dim));
      values().template copy_from<C::kThreads>(block_.own_rows(problem_.value, problem_.value_dim));
      fetch_queries(visit.index, 0);
      fetch_bias(visit);
    }
    while (visit) {
      const Visit<int> after = walk.template next<C::kHasPlainVisits>();
      synchronize();
      if (visit.plain_tiles == 0) visit_any(visit, after);
      for (; C::kHasPlainVisits && visit.plain_tiles > 0; --visit.plain_tiles, visit.index += args_.grid.splits) {
        // After the last, any tile will do.
        visit_plain(visit, visit.plain_tiles > 1 ? visit.index + args_.grid.splits : larger(after.index, 0));
      }
      visit = after;
    }
    if constexpr (kInPairs) {
      block_.store_strip(either_[0], 0, sums_keys(), args_);
    } else {
      block_.store(grad_key_, grad_value_, args_);
    }
  }

 private:
  SDPA_DEVICE static void synchronize() {
    ptx::wait_for_copies();
    __syncthreads();
  }

  // ---- The two schedules

  SDPA_DEVICE void visit_any(const Visit<int>& visit, const Visit<int>& next) {
    if (C::kStages == 2 && next) fetch_queries(next.index, 1 - stage_);
    if constexpr (kInPairs) {
      sum_either_gradient(visit);
    } else if (block_.warp_has_rows()) {
      sum_key_gradients<false>(visit, 0, [] {});
    }
    __syncthreads();
    if (C::kStages == 1 && next) fetch_queries(next.index, 0);
    if (next) fetch_bias(next);
    if (args_.grad_query_sum.data) sum_query_gradient(block_.query_tile(visit.index), 0);
    if (args_.grad_bias) store_bias_gradient(block_.query_tile(visit.index));
    stage_ = (stage_ + 1) % C::kStages;
  }

  // The first half has no branch, so the compiler fits all else in between the products. With two stages, the room for
  // a bias is a second buffer for dS, and one barrier a visit is enough.
  SDPA_DEVICE void visit_plain(const Visit<int>& visit, int next) {
    if (C::kStages == 2) fetch_stats(next, 1 - stage_);
    sum_key_gradients<C::kHasPlainVisits>(visit, stage_, [&] {
      if (C::kStages == 2) fetch_rows(next, 1 - stage_);
    });
    synchronize();
    if (C::kStages == 1) fetch_queries(next, 0);
    if (args_.grad_query_sum.data) sum_query_gradient(block_.query_tile(visit.index), stage_);
    if (C::kStages == 1) synchronize();
    stage_ = (stage_ + 1) % C::kStages;
  }

  // ---- Shared memory

  SDPA_DEVICE static unsigned char* after(int key_tiles, int column_tiles = 0, int score_tiles = 0) {
    return ptx::dynamic_shared_memory() + key_tiles * KeyTile::kBytes + column_tiles * ColumnTile::kBytes +
           score_tiles * BiasTile::kBytes;
  }
  SDPA_DEVICE static uint32_t thread() { return fresh_thread_index(); }
  SDPA_DEVICE static KeyTile keys() { return {after(0), thread()}; }
  SDPA_DEVICE static KeyTile values() { return {after(1), thread()}; }
  SDPA_DEVICE static ColumnTile queries(int stage) { return {after(2, 2 * stage), thread()}; }
  SDPA_DEVICE static ColumnTile grads(int stage) { return {after(2, 2 * stage + 1), thread()}; }
  SDPA_DEVICE static BiasTile bias() { return {after(2, 2 * C::kStages, 1), thread()}; }

  // Of dS.
  SDPA_DEVICE static Square<kType> square(int buffer, int key_strip, int query_strip) {
    unsigned char* bytes =
        after(2, 2 * C::kStages, buffer) + (key_strip * kQueryStrips + query_strip) * Square<kType>::kBytes;
    return {reinterpret_cast<uint32_t*>(bytes)};
  }

  // This thread's first of those that a pair passes. The others follow, 32 apart.
  SDPA_DEVICE static float* passed_weights() {
    const uint32_t own = thread();
    return reinterpret_cast<float*>(after(2, 2 * C::kStages, 2)) + strip_row<C>(0, own) * C::kColumns + own % 32;
  }

  // These take a position of the walk.

  SDPA_DEVICE void fetch_queries(int position, int stage) const {
    fetch_stats(position, stage);
    fetch_rows(position, stage);
  }

  SDPA_DEVICE void fetch_stats(int position, int stage) const {
    ColumnStats<C>::get(stage).fetch(args_.stats, block_, block_.query_tile(position));
  }

  SDPA_DEVICE void fetch_rows(int position, int stage) const {
    const QueryTile tile = block_.query_tile(position);
    queries(stage).template copy_from<C::kThreads>(block_.query_rows(problem_.query, tile, problem_.head_dim));
    grads(stage).template copy_from<C::kThreads>(block_.query_rows(args_.grad_out, tile, problem_.value_dim));
  }

  SDPA_DEVICE bool stages_bias() const { return kType != DType::f32 && args_.scoring.aligned_bias; }

  SDPA_DEVICE void fetch_bias(const Visit<int>& visit) const {
    if (!stages_bias() || !ScoreTile<C>::is_biased(problem_, visit)) return;
    const ScoreView& view = problem_.bias;
    const QueryTile tile = block_.query_tile(visit.index);
    const int first_query = tile.index * C::kColumns;
    const int64_t corner = view.offset(block_.place.batch, tile.head, first_query, block_.keys.begin);
    bias().template copy_from<C::kThreads, /*kRagged=*/true>(
        Rows<kType>{static_cast<const tile::Element<kType>*>(view.data) + corner, view.query_stride,
                    block_.sequence.queries - first_query, block_.keys.end - block_.keys.begin});
  }

  template <class Use>
  SDPA_DEVICE static void read_staged_bias(int strip, Use use) {
    if constexpr (kType != DType::f32) {
#pragma unroll
      for (int block = 0; block < kQueryStrips; ++block) {
        uint32_t pairs[4];
        bias().load_right_transposed(pairs, kStrip * block, 2 * strip_row<C>(strip, thread()));
        tile::read_bias_block<kType>(block, {pairs[0], pairs[2], pairs[1], pairs[3]}, use);
      }
    }
  }

  // ---- The first half

  // dV comes before dP, so that the weights and their gradient are never both in registers beside their 16-bit forms.
  template <bool kPlain, class Meanwhile>
  SDPA_DEVICE void sum_key_gradients(const Visit<int>& visit, int buffer, Meanwhile meanwhile) {
    const QueryTile tile = block_.query_tile(visit.index);
    const int stage = stage_;
    const Scoring& scoring = args_.scoring;
    const ColumnStats<C>& stats = ColumnStats<C>::get(stage);
    const bool drops = !kPlain && problem_.dropout;
    const auto place_of = [&](int strip) { return block_.strip(tile.head, strip); };
    ScoreTile<C> score_tiles[C::kStrips];
    typename ScoreTile<C>::CapDerivative derivatives[C::kStrips];
    tile::ScoreBits<C::kColumns> kept[C::kStrips];
    const int head_dim = kPlain ? C::kWidth : problem_.head_dim, value_dim = kPlain ? C::kWidth : problem_.value_dim;

    if constexpr (!kPlain) {
      for_each_strip<C>([&](int strip) { score_tiles[strip] = {scoring, place_of(strip), tile.index, visit}; });
    }
    Scores weights = contract(keys(), queries(stage), head_dim);
    meanwhile();
    if constexpr (!kPlain) {
      for_each_strip<C>(
          [&](int strip) { derivatives[strip] = finish(score_tiles[strip], weights[strip], tile, strip); });
    }
    stats.template normalize<kPlain>(weights, scoring.late_scale);

    auto for_values = as_weights<kType>(weights);
    if (drops) {
      for_each_strip<C>([&](int strip) {
        kept[strip] = block_.find_kept(problem_, tile, strip);
        auto survivors = weights[strip];
        kept[strip].select(survivors, 0.f);
        for_values[strip] = as_weights<kType>(survivors);
      });
    }
    if (!kPlain) for_each_strip<C>([&](int strip) { derivatives[strip].apply(weights[strip], problem_.score); });
    accumulate(grad_value_, for_values, grads(stage), value_dim);

    Scores grad_scores = contract(values(), grads(stage), value_dim);
    if (drops) for_each_strip<C>([&](int strip) { kept[strip].select(grad_scores[strip], 0.f); });
    stats.differentiate(weights, grad_scores, kPlain ? 1.f : problem_.dropout.checked_keep_scale());
    share(grad_scores, buffer);
    if (!kPlain && args_.grad_bias_sum.data) {
      for_each_strip<C>([&](int strip) { reduce_bias_gradient(tile, strip, grad_scores[strip]); });
    }
    accumulate(grad_key_, as_weights<kType>(grad_scores), queries(stage), head_dim);
  }

  // The same steps for a pair of warps, whose products differ only in their operands.
  SDPA_DEVICE void sum_either_gradient(const Visit<int>& visit) {
    static_assert(!kInPairs || (C::kStrips == 1 && kType != DType::f32), "a pair has one strip of 16-bit keys");
    const QueryTile tile = block_.query_tile(visit.index);
    const ColumnStats<C>& stats = ColumnStats<C>::get(stage_);
    const bool of_keys = sums_keys();
    ScoreTile<C> score_tile(args_.scoring, block_.strip(tile.head), tile.index, visit);
    Scores scores = contract(of_keys ? values() : keys(), of_keys ? grads(stage_) : queries(stage_),
                             of_keys ? problem_.value_dim : problem_.head_dim);
    if (!of_keys) {
      const auto derivative = finish(score_tile, scores[0], tile, 0);
      stats.normalize(scores, args_.scoring.late_scale);
      Scores factors = scores;
      derivative.apply(factors[0], problem_.score);
#pragma unroll
      for (int i = 0; i < factors[0].kCount; ++i) passed_weights()[32 * i] = factors[0][i];
    }
    if (problem_.dropout) block_.find_kept(problem_, tile, 0).select(scores[0], 0.f);
    __syncthreads();
    if (of_keys) {
      Scores factors;
#pragma unroll
      for (int i = 0; i < factors[0].kCount; ++i) factors[0][i] = passed_weights()[32 * i];
      stats.differentiate(factors, scores, problem_.dropout.checked_keep_scale());
      share(scores, 0);
      if (args_.grad_bias_sum.data) reduce_bias_gradient(tile, 0, scores[0]);
    }
    accumulate(either_, as_weights<kType>(scores), of_keys ? queries(stage_) : grads(stage_),
               of_keys ? problem_.head_dim : problem_.value_dim);
  }

  SDPA_DEVICE static bool sums_keys() { return in_whole_warp(share_of_warp<C>(thread()) == 1); }

  SDPA_DEVICE auto finish(ScoreTile<C>& score_tile, tile::Accumulator<C::kColumns>& scores, QueryTile tile,
                          int strip) const {
    const Scoring& scoring = args_.scoring;
    return score_tile.finish(scores, scoring, block_.strip(tile.head, strip), [&](auto use) {
      stages_bias() ? read_staged_bias(strip, use) : score_tile.read_bias(scoring, block_.strip(tile.head, strip), use);
    });
  }

  SDPA_DEVICE Scores contract(KeyTile own, ColumnTile other, int channels) const {
    Scores sums{};
    with_precision<kType>(args_.scoring.arithmetic, [&]<Precision kPrecision>() {
      multiply_over_channels<kPrecision, true, C::kStrips>(sums.data(), own, strip_row<C>(0, own.thread), other,
                                                           channels);
    });
    return sums;
  }

  template <class Weights>
  SDPA_DEVICE void accumulate(Strips<C, C::kWidth>& sums, const Weights& weights, ColumnTile other,
                              int channels) const {
    with_precision<kType>(args_.scoring.arithmetic, [&]<Precision kPrecision>() {
      multiply_over_rows<kPrecision, C::kStrips>(sums.data(), weights.data(), 0, other, channels);
    });
  }

  SDPA_DEVICE static void share(const Scores& grad_scores, int buffer) {
    for_each_strip<C>([&](int strip) {
#pragma unroll
      for (int block = 0; block < kQueryStrips; ++block) {
        square(buffer, strip_row<C>(strip, thread()) / kStrip, block)
            .store(as_weights<kType>(grad_scores[strip].square(block)));
      }
    });
  }

  SDPA_DEVICE void reduce_bias_gradient(QueryTile tile, int strip, const tile::Accumulator<C::kColumns>& from) const {
    const passes::GradAccum& sum = args_.grad_bias_sum;
    const int row = strip_row<C>(strip, thread()), first_group = tile.index * C::kColumns / 8;
    reduce_strip(
        sum.at(args_.bias_matrices.index(block_.place.batch, tile.head), block_.key(row) / kStrip, first_group),
        block_.has(row) ? sum.groups - first_group : 0, from);
  }

  // ---- The second half

  SDPA_DEVICE void sum_query_gradient(QueryTile tile, int buffer) const {
    constexpr int kAbreast = C::kWidth / kDqChannels;
    const int warp = thread() / 32, first_strip = warp / kAbreast * kDqStrips,
              first_channel = warp % kAbreast * kDqChannels;
    if (!in_whole_warp(first_channel < problem_.head_dim)) return;

    tile::Accumulator<kDqChannels> sums[kDqStrips] = {};
    const uint32_t lane = tile::fresh_lane_index();
    with_precision<kType>(args_.scoring.arithmetic, [&]<Precision kPrecision>() {
#pragma unroll
      for (int step = 0; step < kKeyStrips; ++step) {
        decltype(square(0, 0, 0).load_transposed()) weights[kDqStrips];
#pragma unroll
        for (int strip = 0; strip < kDqStrips; ++strip)
          weights[strip] = square(buffer, step, first_strip + strip).load_transposed();
        const SharedTile<kType, kStrip, C::kWidth> rows{after(0) + step * kStrip * KeyTile::kRowBytes, lane};
        multiply_over_rows<kPrecision, kDqStrips>(sums, weights, 0, rows, kDqChannels, first_channel);
      }
    });

    const passes::GradAccum& sum = args_.grad_query_sum;
    const int first = tile.index * kQueryStrips + first_strip, first_group = first_channel / 8;
    float* to = passes::grad_query_strip(sum, problem_, block_.sequence, block_.place.batch, tile.head, first) +
                first_group * sum.kGroupFloats;
#pragma unroll
    for (int strip = 0; strip < kDqStrips; ++strip) {
      const bool exists = (first + strip) * kStrip < block_.sequence.queries;
      reduce_strip(to + strip * sum.groups * sum.kGroupFloats, exists ? sum.groups - first_group : 0, sums[strip]);
    }
  }

  // The warps take turns at 16 queries by 32 keys.
  SDPA_DEVICE void store_bias_gradient(QueryTile tile) const {
    const ScoreView& to = args_.grad_bias;
    constexpr int kAbreast = kKeyStrips / 2;
#pragma unroll 1
    for (int part = thread() / 32; part < kQueryStrips * kAbreast; part += kWarps) {
      const int strip = part / kAbreast, step = part % kAbreast * 2, first_key = block_.key(step * kStrip);
      const tile::Accumulator<kStrip> halves[2] = {square(0, step, strip).read_transposed(),
                                                   square(0, step + 1, strip).read_transposed()};
      const int upper = tile.index * C::kColumns + strip * kStrip + tile::fresh_lane_index() / 4;
      const auto offset = [&](int query) {
        return query < block_.sequence.queries ? to.offset(block_.place.batch, tile.head, query, first_key) : -1;
      };
      const int columns = block_.keys.end - first_key;
      tile::store_scores<kType>(tile::side_by_side(halves), to, {offset(upper), offset(upper + 8)}, columns,
                                kType != DType::f32 && columns >= 2 * kStrip);
    }
  }

  const BackwardArgs& args_;
  const Problem& problem_;
  const KeyBlock<C>& block_;
  int stage_ = 0;
  Strips<C, C::kWidth> grad_key_{};
  Strips<C, C::kWidth> grad_value_{};
  Strips<C, C::kWidth> either_{};  // In pairs, instead of those two.
};

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocks) backward_kernel(const __grid_constant__ BackwardArgs args) {
  ptx::wait_for_previous_kernel();
  const Place place(args.grid, args.scoring.work, /*of_queries=*/false);
  if (!place.has_work()) return;
  const KeyBlock<C> located(args.scoring, place);
  BackwardBlock<C>(args, park<C>(located)).run();
}

}  // namespace

void launch(int variant, const BackwardArgs& args, int64_t blocks, const cuda::Context& context) {
  with_config<Pass::backward>(variant, args.scoring.problem.dtype, [&]<class C>() {
    cuda::launch_early<backward_kernel<C>>({blocks, C::kThreads, C::kSharedBytes}, args, context);
  });
}

}  // namespace sdpa_memeff::portable
