// The backward pass on Hopper.
//
// A block owns a tile of keys and walks over the queries that see them, so dK and dV stay in registers. It computes the
// scores transposed, keys down and queries across, which lets P and dS feed those two products from registers:
//
//   S = K Q^T     P = exp(S - logsumexp)     dV += P dO
//   dP = V dO^T   dS = P (dP - delta)        dK += dS Q      dQ = dS^T K
//
// dS also goes through shared memory, for dQ, which is added to a sum in global memory: one that the blocks share, or
// the block's own if it takes all the keys in turn (backward_sums.cuh).
#pragma once

#include "cuda/hopper/backward_producer.cuh"
#include "cuda/hopper/backward_sums.cuh"
#include "cuda/hopper/kernel.cuh"
#include "cuda/hopper/product.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/tile/bias.cuh"
#include "cuda/tile/dropout.cuh"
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
      apply(4 * group, pair.x), apply(4 * group + 1, pair.y), apply(4 * group + 2, pair.x),
          apply(4 * group + 3, pair.y);
    }
  }

 private:
  static constexpr int kGroups = kQueries / 8;

  const float2* pairs_;
  float2 early_[kEarly];
};

template <class Block>
class BackwardConsumer {
  static constexpr DType kType = Block::kType;
  static constexpr bool kWide = Block::kWide;
  static constexpr int kQueries = Block::kScoreQueries;

  using Scores = tile::Accumulator<kQueries>;
  using Operand = tile::Operand<kType, kQueries>;
  using Bits = tile::ScoreBits<kQueries>;
  // As much early as the registers allow.
  static constexpr int kEarlyGroups = Block::kHeadDim < 128 && kQueries == 64 ? 8 : Block::kStagesBias ? 2 : 4;
  using Logsumexps = StatsOfColumns<kQueries, kType == DType::f32 ? 1 : kEarlyGroups>;
  using QueryStats = StatsOfColumns<kQueries, kType == DType::f32 || kQueries == 128 ? 1 : 2>;
  using GradKeys = tile::Accumulator<Block::kDkChannels>;
  using GradValues = tile::Accumulator<Block::kDvChannels>;

 public:
  SDPA_DEVICE BackwardConsumer(const BackwardArgs& args, Block& block, int warp)
      : args_(args), block_(block), warp_(warp), products_{args.inputs.coarse} {}

  SDPA_DEVICE void run() {
    for (;; block_.items.release(counts_.items++)) {
      const BackwardItem& item = block_.items.receive(counts_.items);
      const int visits = uniform(item.visits);
      if (visits < 0) break;

      GradKeys grad_keys;
      GradValues grad_values;
      grad_keys.clear();
      grad_values.clear();
      if (visits > 0) {
        block_.key_ring.wait_full(counts_.keys);
#pragma unroll 1
        for (int left = visits; left > 0; --left) visit_queries(item, grad_keys, grad_values);
        block_.key_ring.release(counts_.keys++);
      }

      const Problem& problem = this->problem();
      store(item, grad_keys, problem.scale, problem.head_dim, args_.params.grad_key, args_.partial.key);
      store(item, grad_values, problem.dropout.checked_keep_scale(), problem.value_dim, args_.params.grad_value,
            args_.partial.value);
    }
  }

 private:
  SDPA_DEVICE const Problem& problem() const { return args_.params.problem; }

  // Where this warp's strip of scores starts in the tile.
  SDPA_DEVICE int first_key() const { return 16 * (kWide ? warp_ % 4 : warp_); }
  SDPA_DEVICE int first_query() const { return kWide ? warp_ / 4 * kQueries : 0; }
  // Where this warpgroup's part of dK or dV starts.
  SDPA_DEVICE int first_channel(int channels) const { return kWide ? warp_ / 4 * channels : 0; }

  SDPA_DEVICE StripPlace place_of(const BackwardItem& item, const Visit& visit) const {
    return {item.batch, visit.head, item.key_tile * Block::kKeyTile + first_key(),
            visit.tile * Block::kQueryTile + first_query()};
  }

  // Each step's arithmetic runs while the tensor cores work on the product started before it. While they do, they take
  // most of shared memory's bandwidth, so what a step reads from there is asked for well ahead.
  SDPA_DEVICE void visit_queries(const BackwardItem& item, GradKeys& grad_keys, GradValues& grad_values) {
    const uint32_t count = counts_.queries++, ds_count = Block::count_of_ds(count);
    const int key_stage = block_.key_ring.stage(counts_.keys), my_keys = first_key() / 64 * 64;
    const auto& keys = block_.keys[key_stage];
    const int stage = block_.query_ring.wait_full(count);
    const auto& queries = block_.queries[stage];
    // Registers are short, so this is read as needed; but fp32 gives up the stage before it is done.
    std::conditional_t<kType == DType::f32, const Visit, const Visit&> visit = block_.visits[stage];
    const int flags = visit.flags;
    const Logsumexps logsumexp(block_.stats[stage].logsumexp + first_query());

    Scores weights, grads;
    products_.template start<Block::kHeadDim>(weights, rows_of(keys, my_keys), rows_of(queries, first_query()));
    const auto& grad_out = block_.grads[block_.grad_ring.wait_full(count)];
    products_.template start<Block::kValueDim>(grads, rows_of(block_.values[key_stage], my_keys),
                                               rows_of(grad_out, first_query()));
    if constexpr (Block::kBulkDq) {
      if (args_.own_grad_query && has_any(flags, Visit::kResumed))
        OwnGradQuery<Block>(args_, block_, item, visit, warp_).fetch();
    }
    const Bits kept = find_kept(item, visit);
    weigh(item, visit, flags, stage, logsumexp, weights);

    const QueryStats delta(block_.stats[stage].delta + first_query());
    if constexpr (kType == DType::f32) {  // The pieces of P leave no room for P itself while dV runs.
      finish<0>(grads);
      to_score_grads(weights, kept, delta, grads);
      write_grad_bias<kType>(args_, item.sequence, place_of(item, visit), grads);
    }
    Operand operand;
    drop(weights, kept, operand);
    if constexpr (kWide) share(ds_count - 1, operand);
    add_over_queries(grad_values, ds_count - 1, operand, grad_out);

    if constexpr (kType != DType::f32) {
      finish<1>(grads);
      to_score_grads(weights, kept, delta, grads);
    }
    Operand grad_operand;
    grad_operand.assign(grads);
    if constexpr (kWide) finish_grad_values(count, grad_values);  // Frees the tile that dS may need.
    share(ds_count, grad_operand);
    // After the fence in share(), which would wait for these writes.
    if constexpr (Block::kStagesBias) write_grad_bias<kType>(args_, item.sequence, place_of(item, visit), grads);
    if constexpr (!kWide) finish_grad_values(count, grad_values);

    // dQ leaves while dK runs. In fp32 nothing overlaps, and dK goes first to free Q's buffer sooner.
    if constexpr (kType == DType::f32) {
      add_over_queries(grad_keys, ds_count, grad_operand, queries);
      block_.query_ring.release(count);
    }
    tile::Accumulator<Block::kDqChannels> grad_queries;
    const auto& score_grads = block_.scores[block_.score_ring.wait_full(ds_count)];
    products_.template start<Block::kKeyTile>(grad_queries, rows_of(score_grads, Block::dq_row(warp_ / 4)),
                                              columns_of(keys, Block::dq_channel(warp_ / 4)));
    if constexpr (kType != DType::f32) add_over_queries(grad_keys, ds_count, grad_operand, queries);
    finish<kType == DType::f32 ? 0 : 1>(grad_queries);
    write_grad_query(args_, block_, item, visit, warp_, count, grad_queries);
    if constexpr (kType != DType::f32) {
      finish<0>(grad_keys);
      block_.query_ring.release(count);
    }
    block_.score_ring.release(ds_count);
  }

  // ---- The steps

  SDPA_DEVICE Bits find_kept(const BackwardItem& item, const Visit& visit) const {
    if (!problem().dropout) return {};
    const StripPlace place = place_of(item, visit);
    return tile::kept_transposed<kQueries>(problem().dropout, place.batch * problem().heads + place.head,
                                           place.first_query, place.first_key);
  }

  SDPA_DEVICE Bits find_visible(const BackwardItem& item, const Visit& visit) const {
    Bits visible;
    if (visit.flags & Visit::kMasked) {
      const uint32_t* bits = args_.inputs.mask_tiles.bits + int64_t{visit.mask_tile} * Block::kMaskWords;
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
    return visible;
  }

  // Waits for S and turns it into P.
  SDPA_DEVICE void weigh(const BackwardItem& item, const Visit& visit, int flags, int stage,
                         const Logsumexps& logsumexp, Scores& scores) const {
    const bool hides = has_any(flags, Visit::kEdge | Visit::kMasked), biased = has_any(flags, Visit::kBiased);
    Bits visible;
    Scores bias{};
    if (hides) visible = find_visible(item, visit);
    if (kType == DType::f32 && biased) load_bias(item, visit, bias);
    finish<1>(scores);

    if constexpr (Block::kScores == plan::Scores::plain) {
      const float to_log2 = problem().scale * tile::kLog2e;
      if (hides) visible.select(scores, -INFINITY);
      logsumexp.for_each(
          [&](int i, float log2_sum) { scores[i] = tile::probability(fmaf(scores[i], to_log2, -log2_sum)); });
    } else {
      if constexpr (!Block::kStagesBias) {
        tile::add_bias(scores, problem().scale, bias);
      } else if (biased) {
        add_staged_bias(stage, scores);
      } else {
        scores.scale(problem().scale);
      }
      if (hides) visible.select(scores, -INFINITY);
      // Subtracting first keeps finfo.min from overflowing.
      logsumexp.for_each([&](int i, float log_sum) { scores[i] = (scores[i] - log_sum) * tile::kLog2e; });
      if (has_any(flags, Visit::kResiduals)) {
        QueryStats(block_.stats[stage].residual + first_query()).for_each([&](int i, float residual) {
          scores[i] -= residual;
        });
      }
#pragma unroll
      for (int i = 0; i < scores.kCount; ++i) scores[i] = tile::probability(scores[i]);
    }
  }

  // This lane's part in moving one 16x16 block of the strip to or from a [query, key] tile, transposing it.
  template <class Tile>
  SDPA_DEVICE uint32_t block_address(const Tile& tile, int block, int piece, bool one_row = false) const {
    const int lane = tile::lane_index(), query = first_query() + 16 * block + lane / 16 * 8 + lane % 8;
    return tile.address(one_row ? 0 : query, first_key() + (lane & 8), piece);
  }

  SDPA_DEVICE void add_staged_bias(int stage, Scores& scores) const {
#pragma unroll
    for (int block = 0; block < kQueries / 16; ++block) {
      uint32_t pairs[4];
      ptx::load_matrices_transposed(pairs,
                                    block_address(block_.biases[stage], block, 0, problem().bias.query_stride == 0));
      tile::add_bias_block<kType>(scores, problem().scale, block, pairs);
    }
  }

  SDPA_DEVICE void load_bias(const BackwardItem& item, const Visit& visit, Scores& to) const {
    const ScoreView& bias = problem().bias;
    const StripPlace place = place_of(item, visit);
    const auto row = [&](int half) {
      const int key = smaller(place.first_key + tile::lane_row() + 8 * half, item.sequence.keys - 1);
      return static_cast<const float*>(bias.data) + bias.offset(place.batch, place.head, place.first_query, key);
    };
    tile::for_each_bias<DType::f32, kQueries>({row(0), row(1)}, bias.query_stride,
                                              item.sequence.queries - place.first_query,
                                              [&](int i, float value) { to[i] = value; });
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
    if (problem().dropout) {
      grads.scale(problem().dropout.checked_keep_scale());
      kept.select(grads, 0.f);
    }
    deltas.for_each([&](int i, float delta) { grads[i] = weights[i] * (grads[i] - delta); });
  }

  // Puts this warp's strip into a score tile, for both warpgroups to multiply.
  SDPA_DEVICE void share(uint32_t count, const Operand& strip) {
    const int stage = block_.score_ring.wait_empty(count);
#pragma unroll
    for (int piece = 0; piece < Block::kPieces; ++piece) {
#pragma unroll
      for (int block = 0; block < kQueries / 16; ++block) {
        ptx::store_matrices_transposed(block_address(block_.scores[stage], block, piece), strip.blocks[piece][block]);
      }
    }
    ptx::fence_async_shared();
    warp_arrive(block_.score_ring.full[stage]);
  }

  // total += strip * rows. The wide form takes the strips of both warpgroups, from score tile `count`.
  template <int kChannels, class Tile>
  SDPA_DEVICE void add_over_queries(tile::Accumulator<kChannels>& total, uint32_t count, Operand& strip,
                                    const Tile& rows) {
    const auto channels = columns_of(rows, first_channel(kChannels));
    if constexpr (kWide) {
      products_.template add<Block::kQueryTile>(total, columns_of(block_.scores[block_.score_ring.wait_full(count)]),
                                                channels);
    } else {
      products_.template add<Block::kQueryTile>(total, strip, channels);
    }
  }

  SDPA_DEVICE void finish_grad_values(uint32_t count, GradValues& grad_values) {
    finish<0>(grad_values);
    block_.grad_ring.release(count);
    if constexpr (kWide) block_.score_ring.release(2 * count);
  }

  // Writes dK or dV, or this split's part of it.
  template <int kChannels>
  SDPA_DEVICE void store(const BackwardItem& item, tile::Accumulator<kChannels>& grads, float scale, int channels,
                         const RowView& whole, float* partial) const {
    if (!whole) return;
    const int key = item.key_tile * Block::kKeyTile + first_key() + tile::lane_row(), column = first_channel(kChannels);
    grads.scale(scale);
    if (partial) {
      const auto row = [&](int key) {
        const int64_t index = int64_t{item.batch * problem().key_heads + item.key_head} * problem().keys + key;
        return key < item.sequence.keys ? partial + (index * args_.partial.splits + item.split) * channels + column
                                        : nullptr;
      };
      tile::store_rows<DType::f32>(grads, {row(key), row(key + 8)}, channels - column);
    } else {
      const auto row = [&](int key) {
        auto* start = whole.row<tile::Element<kType>>(item.batch, item.key_head, item.sequence.key_start + key);
        return key < item.sequence.keys ? start + column : nullptr;
      };
      tile::store_rows<kType>(grads, {row(key), row(key + 8)}, channels - column);
    }
  }

  const BackwardArgs& args_;
  Block& block_;
  const int warp_;
  const Products<kType, Block::kPieces, /*kMirrored=*/true> products_;
  BackwardCounts counts_;
};

template <class Block>
__global__ void __launch_bounds__(Block::Threads::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardArgs args) {
  Block& block = *reinterpret_cast<Block*>(ptx::dynamic_shared_memory());
  start_block(block, args);
  const auto move_data = [&](int warp) {
    if (warp == 0) {
      BackwardProducer<Block>(args, block).run();
    } else if (warp < 3) {
      if (Block::has_dq_writers(args)) GradQueryWriter<Block>(args, block, warp - 1).run();
    } else if (Block::has_bias_writer(args)) {
      write_bias_tiles(args, block);
    }
  };
  constexpr int kProducerRegisters = Block::kQueryTile == 128 || Block::kHeadDim >= 128 || Block::kPieces > 1 ? 24 : 40;
  Block::Threads::template run<kProducerRegisters>(move_data,
                                                   [&](int warp) { BackwardConsumer<Block>(args, block, warp).run(); });
}

template <int kVariant>
void launch_backward(const BackwardArgs& args, const cuda::Context& context) {
  with_input_type<plan::kBackwardVariants[kVariant].scores>(args.params.problem.dtype, [&]<DType kType> {
    using Block = BackwardBlock<kVariant, kType>;
    static_assert(sizeof(Block) <= 227 * 1024, "the variant exceeds shared memory");
    cuda::launch_early<backward_kernel<Block>>({args.plan.schedule.blocks, Block::Threads::kThreads, sizeof(Block)},
                                               args, context);
  });
}

template void launch_backward<SDPA_VARIANT>(const BackwardArgs&, const cuda::Context&);

}  // namespace sdpa_memeff::hopper
