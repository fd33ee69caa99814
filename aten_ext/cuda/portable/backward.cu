// The backward pass in one kernel. A block owns a tile of keys, and walks over the queries of every head that reads
// them. A visit has two halves, with a barrier before each:
//
//   each warp for its keys      S = K Q^T     dP = V dO^T     dV += P dO     dK += dS Q
//   each for a part of dQ       dQ += dS^T K, added to a sum that all blocks share
//
// dS passes between the halves through shared memory.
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
  static constexpr int kKeyStrips = C::kRows / kStrip, kQueryStrips = C::kColumns / kStrip;

  // A warp's part of a tile of dQ, as square as it can be.
  static constexpr int kDqElements = C::kColumns * C::kWidth / kWarps;
  static constexpr int kDqChannels = smaller(kDqElements / kStrip, 32);
  static constexpr int kDqStrips = kDqElements / kDqChannels / kStrip;

  using Scores = Strips<C, C::kColumns>;
  using KeyTile = SharedTile<kType, C::kRows, C::kWidth>;
  using ColumnTile = SharedTile<kType, C::kColumns, C::kWidth>;
  using BiasTile = SharedTile<kType, C::kColumns, C::kRows>;

  // A Visit, and where it leads.
  struct Stop {
    Visit<int> visit;
    QueryTile tile;
  };

 public:
  SDPA_DEVICE BackwardBlock(const BackwardArgs& args, const KeyBlock<C>& block)
      : args_(args), problem_(args.scoring.problem), block_(block) {}

  SDPA_DEVICE void run() {
    auto walk = block_.walk(args_.scoring, args_.grid.splits);
    const auto next_stop = [&] {
      const Visit<int> visit = walk.next();
      return Stop{visit, visit ? block_.query_tile(problem_, visit.index) : QueryTile{}};
    };
    const bool has_rows = block_.warp_has_rows();
    if (!has_rows) share(Scores{});  // Once and for all.

    Stop stop = next_stop();
    if (stop.visit) {
      keys().template copy_from<C::kThreads>(block_.own_rows(problem_.key, problem_.head_dim));
      values().template copy_from<C::kThreads>(block_.own_rows(problem_.value, problem_.value_dim));
      fetch_queries(stop.tile, 0);
      fetch_bias(stop);
    }
    for (int stage = 0; stop.visit; stage = (stage + 1) % C::kStages) {
      const Stop next = next_stop();
      ptx::wait_for_copies();
      __syncthreads();
      if (C::kStages == 2 && next.visit) fetch_queries(next.tile, 1 - stage);
      if (has_rows) sum_key_gradients(stop, stage);

      __syncthreads();
      if (C::kStages == 1 && next.visit) fetch_queries(next.tile, 0);
      if (next.visit) fetch_bias(next);
      if (args_.grad_query_sum.data) sum_query_gradient(stop.tile);
      if (args_.grad_bias) store_bias_gradient(stop.tile);
      stop = next;
    }
    block_.store(grad_key_, grad_value_, args_);
  }

 private:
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
  SDPA_DEVICE static Square<kType> square(int key_strip, int query_strip) {
    unsigned char* bytes = after(2, 2 * C::kStages) + (key_strip * kQueryStrips + query_strip) * Square<kType>::kBytes;
    return {reinterpret_cast<uint32_t*>(bytes)};
  }

  SDPA_DEVICE void fetch_queries(QueryTile tile, int stage) const {
    queries(stage).template copy_from<C::kThreads>(block_.query_rows(problem_.query, tile, problem_.head_dim));
    grads(stage).template copy_from<C::kThreads>(block_.query_rows(args_.grad_out, tile, problem_.value_dim));
    ColumnStats<C>::get(stage).fetch(args_.stats, block_, tile);
  }

  SDPA_DEVICE bool stages_bias() const { return kType != DType::f32 && args_.scoring.aligned_bias; }

  SDPA_DEVICE void fetch_bias(const Stop& stop) const {
    if (!stages_bias() || !ScoreTile<C>::is_biased(problem_, stop.visit)) return;
    const ScoreView& view = problem_.bias;
    const int first_query = stop.tile.index * C::kColumns;
    const int64_t corner = view.offset(block_.place.batch, stop.tile.head, first_query, block_.keys.begin);
    bias().template copy_from<C::kThreads>(Rows<kType>{static_cast<const tile::Element<kType>*>(view.data) + corner,
                                                       view.query_stride, block_.sequence.queries - first_query,
                                                       block_.keys.end - block_.keys.begin});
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

  SDPA_DEVICE void sum_key_gradients(const Stop& stop, int stage) {
    const Scoring& scoring = args_.scoring;
    const ColumnStats<C>& stats = ColumnStats<C>::get(stage);
    const auto place_of = [&](int strip) { return block_.strip(stop.tile.head, strip); };
    ScoreTile<C> score_tiles[C::kStrips];
    typename ScoreTile<C>::CapDerivative derivatives[C::kStrips];
    tile::ScoreBits<C::kColumns> kept[C::kStrips];

    for_each_strip([&](int strip) { score_tiles[strip] = {scoring, place_of(strip), stop.tile.index, stop.visit}; });
    Scores weights = contract(keys(), queries(stage), problem_.head_dim);
    for_each_strip([&](int strip) {
      derivatives[strip] = score_tiles[strip].finish(weights[strip], scoring, place_of(strip), [&](auto use) {
        stages_bias() ? read_staged_bias(strip, use) : score_tiles[strip].read_bias(scoring, place_of(strip), use);
      });
    });
    stats.normalize(weights, scoring.late_scale);
    if constexpr (C::kVariant.dv_first) {
      auto for_values = as_weights<kType>(weights);
      if (problem_.dropout) {
        for_each_strip([&](int strip) {
          kept[strip] = block_.find_kept(problem_, stop.tile, strip);
          auto survivors = weights[strip];
          kept[strip].select(survivors, 0.f);
          for_values[strip] = as_weights<kType>(survivors);
        });
      }
      for_each_strip([&](int strip) { derivatives[strip].apply(weights[strip], problem_.score); });
      accumulate(grad_value_, for_values, grads(stage), problem_.value_dim);
      Scores grad_scores = contract(values(), grads(stage), problem_.value_dim);
      if (problem_.dropout) for_each_strip([&](int strip) { kept[strip].select(grad_scores[strip], 0.f); });
      stats.differentiate(weights, grad_scores, problem_.dropout.checked_keep_scale());
      share(grad_scores);
      accumulate(grad_key_, as_weights<kType>(grad_scores), queries(stage), problem_.head_dim);
      if (args_.grad_bias_sum.data) for_each_strip([&](int strip) { reduce_bias_gradient(stop.tile, strip, grad_scores[strip]); });
      return;
    }

    Scores grad_scores = contract(values(), grads(stage), problem_.value_dim);
    if (problem_.dropout) {
      for_each_strip([&](int strip) {
        kept[strip] = block_.find_kept(problem_, stop.tile, strip);
        kept[strip].select(grad_scores[strip], 0.f);
      });
    }
    stats.differentiate(weights, grad_scores, problem_.dropout.checked_keep_scale());
    if (problem_.dropout) for_each_strip([&](int strip) { kept[strip].select(weights[strip], 0.f); });
    if (args_.grad_bias_sum.data)
      for_each_strip([&](int strip) { reduce_bias_gradient(stop.tile, strip, grad_scores[strip]); });
    for_each_strip([&](int strip) { derivatives[strip].apply(grad_scores[strip], problem_.score); });

    share(grad_scores);
    const auto for_keys = as_weights<kType>(grad_scores), for_values = as_weights<kType>(weights);
    accumulate(grad_value_, for_values, grads(stage), problem_.value_dim);
    accumulate(grad_key_, for_keys, queries(stage), problem_.head_dim);
  }

  template <class Function>
  SDPA_DEVICE static void for_each_strip(Function function) {
#pragma unroll
    for (int strip = 0; strip < C::kStrips; ++strip) function(strip);
  }

  SDPA_DEVICE Scores contract(KeyTile own, ColumnTile other, int channels) const {
    Scores sums{};
    with_precision<kType>(args_.scoring.arithmetic, [&]<Precision kPrecision>() {
      multiply_over_channels<kPrecision, true, C::kStrips>(sums.data(), own, strip_row<C>(0, own.thread), other,
                                                           C::kVariant.whole ? C::kWidth : channels);
    });
    return sums;
  }

  template <class Weights>
  SDPA_DEVICE void accumulate(Strips<C, C::kWidth>& sums, const Weights& weights, ColumnTile other,
                              int channels) const {
    with_precision<kType>(args_.scoring.arithmetic, [&]<Precision kPrecision>() {
      multiply_over_rows<kPrecision, C::kStrips>(sums.data(), weights.data(), 0, other,
                                                 C::kVariant.whole ? C::kWidth : channels);
    });
  }

  SDPA_DEVICE static void share(const Scores& grad_scores) {
    for_each_strip([&](int strip) {
#pragma unroll
      for (int block = 0; block < kQueryStrips; ++block) {
        square(strip_row<C>(strip, thread()) / kStrip, block)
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

  SDPA_DEVICE void sum_query_gradient(QueryTile tile) const {
    constexpr int kAbreast = C::kWidth / kDqChannels;
    const int warp = thread() / 32, first_strip = warp / kAbreast * kDqStrips,
              first_channel = warp % kAbreast * kDqChannels;
    if (!in_whole_warp(first_channel < problem_.head_dim)) return;

    tile::Accumulator<kDqChannels> sums[kDqStrips] = {};
    const uint32_t lane = tile::fresh_lane_index();
    with_precision<kType>(args_.scoring.arithmetic, [&]<Precision kPrecision>() {
#pragma unroll
      for (int step = 0; step < kKeyStrips; ++step) {
        decltype(square(0, 0).load_transposed()) weights[kDqStrips];
#pragma unroll
        for (int strip = 0; strip < kDqStrips; ++strip)
          weights[strip] = square(step, first_strip + strip).load_transposed();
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
      const tile::Accumulator<kStrip> halves[2] = {square(step, strip).read_transposed(),
                                                   square(step + 1, strip).read_transposed()};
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
  Strips<C, C::kWidth> grad_key_{};
  Strips<C, C::kWidth> grad_value_{};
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
