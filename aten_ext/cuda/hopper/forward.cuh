// The forward pass on Hopper.
//
// Blocks are persistent. One warp loads (forward_producer.cuh); each of the other warpgroups owns 64 queries and keeps
// their scores, weights and output in registers. The warpgroups play ping-pong on the tensor cores, so that one's
// softmax runs during another's products.
#pragma once

#include "cuda/hopper/forward_epilogue.cuh"
#include "cuda/hopper/forward_producer.cuh"
#include "cuda/hopper/kernel.cuh"
#include "cuda/hopper/product.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/tile/dropout.cuh"
#include "cuda/tile/score.cuh"

namespace sdpa_memeff::hopper {

template <class Block>
class ForwardConsumer {
  static constexpr DType kType = Block::kType;
  static constexpr int kKeyTile = Block::kKeyTile;
  // fp32 and the chunked form make a tile's share of the output apart, so many channels at a time.
  static constexpr int kTermChannels = Block::kValueDim >= 128 ? 64 : Block::kValueDim;

  // Finding an item's slopes anew for each tile takes longer than applying them, but saves four registers.
  static constexpr bool kHoldsAlibi =
      !Block::kPlain && Block::kWarpgroups == 2 && Block::kValueDim <= 128 && kType != DType::f32;

  // The product with V ends as soon as the next tile's maximum is known. All the rest of the softmax can then run
  // without a branch, in the issue slots that the exponentials leave. Three warpgroups leave each other none.
  static constexpr bool kValuesEndEarly = Block::kValueDim <= 128 && Block::kWarpgroups < 3;

  using Scores = tile::Accumulator<kKeyTile>;
  using Weights = tile::Operand<kType, kKeyTile, Block::kPieces>;
  using Output = tile::Accumulator<Block::kValueDim>;
  using Term = tile::Accumulator<kTermChannels>;
  using Softmax = tile::OnlineSoftmax<kType, /*kComparesBits=*/kKeyTile == 128>;
  using Visible = tile::ScoreBits<kKeyTile>;

  struct Totals {
    RowTotal rows[2];
  };

  // What the first warpgroup of a latent variant hands to the second for each tile.
  struct Weighed {
    Weights weights;
    tile::Correction correction;
    float padding[2] = {};  // To a whole chunk.
  };

  // What an input and a weight have been multiplied by when they reach the tensor cores.
  static constexpr float kInputScale = Block::kInFp16x2 ? tile::kFp16InputScale : 1.f;
  static constexpr float kWeightScale = Block::kInFp16x2 ? tile::kFp16WeightScale : 1.f;

 public:
  SDPA_DEVICE ForwardConsumer(const ForwardArgs& args, Block& block, int warp)
      : args_(args),
        block_(block),
        warp_(Block::kLatent ? warp % 4 : warp),
        share_(Block::kLatent ? warp / 4 : 0),
        ping_pong_(warp / 4),
        products_{args.plan.arithmetic == plan::Arithmetic::bf16x2} {}

  SDPA_DEVICE void run() {
    for (;; block_.items.release(counts_.items++)) {
      const ForwardItem& item = block_.items.receive(counts_.items);
      const int visits = uniform(item.visits);
      if (visits < 0) break;

      Output output;
      Softmax softmax;
      if (kHoldsAlibi && problem().score.alibi) alibi_ = find_alibi(item);
      if (visits == 0) {
        output.clear();
      } else if constexpr (Block::kChunked) {
        attend_chunked(item, visits, softmax, output);
      } else if (share_ > 0) {
        follow_weights(visits, output);
      } else if constexpr (!Block::kValuesLag) {
        attend_in_sequence(item, visits, softmax, output);
      } else if constexpr (Block::kInFp16x2) {
        attend_in_fp16x2(item, visits, softmax, output);
      } else {
        attend_overlapped(item, visits, softmax, output);
      }
      if constexpr (Block::kInFp16x2) output.scale(1.f / (kWeightScale * kInputScale));
      const Totals totals = find_totals(softmax);
      auto* staging =
          stages_output() && visits > 0 ? &block_.queries[block_.query_ring.stage(counts_.queries++)] : nullptr;
      ForwardEpilogue<Block>(args_, place()).store(item, totals.rows, output, staging);
      __syncwarp();
    }
    if (stages_output() && ptx::elect_one()) ptx::bulk_wait<0>();  // Shared memory must outlive the copies from it.
  }

 private:
  SDPA_DEVICE Problem problem() const { return problem_of<Block>(args_); }

  SDPA_DEVICE bool stages_output() const {
    return Block::kCanStageOutput && args_.plan.epilogue == plan::Epilogue::staged;
  }

  // ---- The schedules

  SDPA_DEVICE void attend_overlapped(const ForwardItem& item, int visits, Softmax& softmax, Output& output) {
    Scores scores;
    Weights weights;
    auto queries = receive_queries();
    Visit visit = start_scores(queries, scores);
    ping_pong_.pass();
    if (stages_output() && counts_.queries > 0) {  // The previous item's output has had time to leave.
      if (ptx::elect_one()) ptx::bulk_wait_read<0>();
      block_.query_ring.release_unfenced(counts_.queries - 1);
    }
    weigh<0>(item, visit, softmax, scores);
    weights.assign(scores);
    output.clear();

#pragma unroll 1
    for (int left = visits - 1; left > 0; --left) {
      visit = start_scores(queries, scores);
      add_values(weights, output);
      ping_pong_.pass();
      if constexpr (kValuesEndEarly) {
        finish_scores<1>(item, visit, scores);
        softmax.raise_max(scores, softmax_scale());
        if (softmax.is_huge()) softmax.subtract_max(scores);
        finish_values(output);
        softmax.weigh(scores, softmax_scale());
        softmax.rescale_anyway(output);
        weights.assign(scores);
        drop(item, visit, weights);
      } else {
        weigh<1>(item, visit, softmax, scores);
        pin(scores);
        finish_values(output);
        softmax.rescale(output);  // Between the two products, it would keep the tensor cores waiting.
        weights.assign(scores);
      }
    }

    if (!stages_output()) block_.query_ring.release_unfenced(counts_.queries++);
    ping_pong_.take();
    add_values(weights, output);
    ping_pong_.pass();
    finish_values(output);
  }

  // The same order for fp32, which adds to the output outside the tensor cores (see Products::add).
  SDPA_DEVICE void attend_in_fp16x2(const ForwardItem& item, int visits, Softmax& softmax, Output& output) {
    Scores scores;
    Weights weights;
    Term term;
    auto queries = receive_queries();
    Visit visit = start_scores(queries, scores);
    ping_pong_.pass();
    weigh<0>(item, visit, softmax, scores);
    weights.assign(scores);
    output.clear();

#pragma unroll 1
    for (int left = visits - 1; left > 0; --left) {
      visit = start_scores(queries, scores);
      start_term(weights, 0, term);
      ping_pong_.pass();
      softmax.rescale(output);
      weigh<1>(item, visit, softmax, scores);
      add_terms(weights, term, output);
      weights.assign(scores);
    }

    if constexpr (!Block::kSplitsQueries) block_.query_ring.release_unfenced(counts_.queries++);
    ping_pong_.take();
    start_term(weights, 0, term);
    ping_pong_.pass();
    softmax.rescale(output);
    add_terms(weights, term, output);
  }

  // bf16x3 pieces and latent heads leave too few stages for the values to lag.
  SDPA_DEVICE void attend_in_sequence(const ForwardItem& item, int visits, Softmax& softmax, Output& output) {
    output.clear();
    auto queries = receive_queries();
#pragma unroll 1
    for (int left = visits; left > 0; --left) {
      Scores scores;
      const Visit visit = start_scores(queries, scores);
      ping_pong_.pass();
      weigh<0>(item, visit, softmax, scores);
      if (!Block::kSplitsQueries && left == 1) block_.query_ring.release_unfenced(counts_.queries++);
      if constexpr (!Block::kLatent) softmax.rescale(output);
      Weights weights;
      weights.assign(scores);
      if constexpr (Block::kLatent) {
        block_.handover->send(counts_.handovers++, Weighed{weights, softmax.correction()});
        softmax.rescale(output);
      }
      add_values(weights, output);
      finish_values(output);
    }
  }

  // The second warpgroup of a latent variant.
  SDPA_DEVICE void follow_weights(int visits, Output& output) {
    if constexpr (Block::kLatent) {
      output.clear();
#pragma unroll 1
      for (int left = visits; left > 0; --left) {
        block_.key_ring.wait_full(counts_.keys);
        Weighed tile = block_.handover->template receive<Weighed>(counts_.handovers++);
        tile.correction.apply(output);
        add_values(tile.weights, output);
        finish_values(output);
      }
    }
  }

  // For heads too wide for shared memory. Each chunk of channels is a product of its own.
  SDPA_DEVICE void attend_chunked(const ForwardItem& item, int visits, Softmax& softmax, Output& output) {
    constexpr int kChunk = Block::kHeadDim;
    static_assert(kChunk == kTermChannels, "a chunk of V fills one of K's buffers, and makes one term");
    const int value_channels = problem().value_dim - uniform(item.slice) * Block::kValueDim;
    output.clear();
#pragma unroll 1
    for (int left = visits; left > 0; --left) {
      Scores scores;
      Visit visit{};
      scores.clear();
#pragma unroll 1
      for (int channel = 0; channel < problem().head_dim; channel += kChunk) {
        if (channel > 0) block_.key_ring.release_unfenced(counts_.keys++);  // finish_scores() releases the last.
        const auto& queries = block_.queries[block_.query_ring.wait_full(counts_.queries)];
        const int stage = block_.key_ring.wait_full(counts_.keys);
        visit = block_.visits[stage];
        products_.template add<kChunk>(scores, rows_of(queries, warp_ / 4 * 64), rows_of(block_.keys[stage]));
        finish<0>(scores);
        block_.query_ring.release_unfenced(counts_.queries++);
      }
      weigh<0>(item, visit, softmax, scores);
      softmax.rescale(output);
      Weights weights;
      weights.assign(scores);
#pragma unroll
      for (int channel = 0; channel < Block::kValueDim; channel += kChunk) {
        if (channel >= value_channels) break;
        Term term;
        products_.template start<kKeyTile>(term, weights,
                                           columns_of(block_.keys[block_.key_ring.wait_full(counts_.keys)]));
        finish<0>(term);
        block_.key_ring.release_unfenced(counts_.keys++);
        output.add(term, channel);
      }
    }
  }

  // ---- The steps

  SDPA_DEVICE Totals find_totals(const Softmax& softmax) {
    if constexpr (Block::kLatent) {
      if (share_ > 0) return block_.handover->template receive<Totals>(counts_.handovers++);
    }
    const Totals totals{{softmax.total(0, softmax_scale()), softmax.total(1, softmax_scale())}};
    if constexpr (Block::kLatent) block_.handover->send(counts_.handovers++, totals);
    return totals;
  }

  // This warpgroup's rows of Q, as an operand.
  SDPA_DEVICE auto receive_queries() {
    const auto& staged = block_.queries[block_.query_ring.wait_full(counts_.queries)];
    if constexpr (Block::kSplitsQueries) {
      tile::Accumulator<Block::kHeadDim> whole;
#pragma unroll
      for (int i = 0; i < whole.kCount; i += 2) {
        const float2 pair = staged.floats(place().row(tile::half_of(i)), tile::lane_column() + tile::column_of(i));
        whole[i] = pair.x * kInputScale;
        whole[i + 1] = pair.y * kInputScale;
      }
      tile::Operand<kType, Block::kHeadDim, Block::kPieces> pieces;
      pieces.assign(whole);
      block_.query_ring.release(counts_.queries++);
      return pieces;
    } else {
      return rows_of(staged, warp_ / 4 * 64);
    }
  }

  // Starts Q K^T for the next key tile.
  template <class Queries>
  SDPA_DEVICE Visit start_scores(Queries& queries, Scores& scores) {
    const int stage = block_.key_ring.wait_full(counts_.keys);
    const Visit visit = block_.visits[stage];
    ping_pong_.take();
    products_.template start<Block::kHeadDim>(scores, queries, rows_of(block_.keys[stage]));
    return visit;
  }

  SDPA_DEVICE void add_values(Weights& weights, Output& output) {
    if constexpr (Block::kLatent) {
      const auto& keys = block_.keys[block_.key_ring.stage(counts_.keys)];
      products_.template add<kKeyTile>(output, weights, columns_of(keys, share_ * Block::kValueDim));
    } else {
      const int stage = block_.value_ring.wait_full(counts_.values);
      products_.template add<kKeyTile>(output, weights, columns_of(block_.values[stage]));
    }
  }

  SDPA_DEVICE void finish_values(Output& output) {
    finish<0>(output);
    Block::kLatent ? block_.key_ring.release_unfenced(counts_.keys++)
                   : block_.value_ring.release_unfenced(counts_.values++);
  }

  SDPA_DEVICE void start_term(Weights& weights, int channel, Term& term) {
    const int stage = block_.value_ring.wait_full(counts_.values);
    products_.template start<kKeyTile>(term, weights, columns_of(block_.values[stage], channel));
  }

  // The first term has been started.
  SDPA_DEVICE void add_terms(Weights& weights, Term& term, Output& output) {
#pragma unroll
    for (int channel = 0; channel < Block::kValueDim; channel += kTermChannels) {
      if (channel > 0) start_term(weights, channel, term);
      finish<0>(term);
      if (channel + kTermChannels == Block::kValueDim) block_.value_ring.release_unfenced(counts_.values++);
      output.add(term, channel);
    }
  }

  // Waits for the scores, behind which kLater products were started, and applies the bias and the masks.
  template <int kLater>
  SDPA_DEVICE void finish_scores(const ForwardItem& item, const Visit& visit, Scores& scores) {
    const bool hides = has_any(visit.flags, Visit::kHides), biased = has_any(visit.flags, Visit::kBiased);
    Visible visible;
    if (hides) visible = find_visible(item, visit);

    finish<kLater>(scores);
    if constexpr (!Block::kLatent) block_.key_ring.release_unfenced(counts_.keys++);

    if constexpr (!Block::kPlain) {
      const ScoreMod mod = problem().score.with_scale(problem().score.scale * (1.f / (kInputScale * kInputScale)));
      tile::to_scores<kType>(
          scores, mod, Block::kStagesBias && biased, [&](auto use) { read_staged_bias(use); },
          [&] { return (kHoldsAlibi ? alibi_ : find_alibi(item)).further(visit.tile * kKeyTile); });
    }
    if (hides) visible.select(scores, -INFINITY);
  }

  // Waits for the scores and turns them into weights, all in one step.
  template <int kLater>
  SDPA_DEVICE void weigh(const ForwardItem& item, const Visit& visit, Softmax& softmax, Scores& scores) {
    finish_scores<kLater>(item, visit, scores);
    softmax.step(scores, softmax_scale());
    drop(item, visit, scores);
    if constexpr (Block::kInFp16x2) scores.scale(kWeightScale);
  }

  template <class Strip>
  SDPA_DEVICE void drop(const ForwardItem& item, const Visit& visit, Strip& weights) const {
    if (!problem().dropout) return;
    tile::drop(weights, problem().dropout, item.batch * problem().heads + item.head,
               item.query_tile * Block::kQueryTile + 16 * warp_, visit.tile * kKeyTile);
  }

  SDPA_DEVICE float softmax_scale() const { return Block::kPlain ? problem().score.scale : 1.f; }

  SDPA_DEVICE RowPlace<Block> place() const { return {args_.plan, warp_, share_}; }

  SDPA_DEVICE Visible find_visible(const ForwardItem& item, const Visit& visit) const {
    Visible visible;
    if (visit.flags & (Visit::kEdge | Visit::kRanged)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Range keys = problem().keys_seen_by(item.sequence, item.batch, place().query(item, half));
        visible.keep_range(half, keys, visit.tile * kKeyTile);
      }
    }
    if (visit.flags & Visit::kMasked) {
      const uint32_t* bits = args_.inputs.summaries.mask.bits + int64_t{visit.mask_tile} * Block::kMaskWords;
#pragma unroll
      for (int half = 0; half < 2; ++half) visible.keep_summary(half, bits, place().query_in_tile(place().row(half)));
    }
    return visible;
  }

  SDPA_DEVICE tile::Alibi find_alibi(const ForwardItem& item) const {
    const RowPlace<Block> at = place();
    return tile::Alibi::of<false>(problem().score, item.sequence, item.batch, {at.head(item, 0), at.head(item, 1)},
                                  {at.query(item, 0), at.query(item, 1)}, 0);
  }

  template <class Use>
  SDPA_DEVICE void read_staged_bias(Use use) {
    const auto staged_row = [&](int row) { return problem().bias.query_stride ? place().query_in_tile(row) : 0; };
    if constexpr (!Block::kStagesBias) {
      return;
    } else if (problem().bias.dtype == DType::f32) {
      constexpr int kInBuffer = Scores::kCount * size_of(kType) / 4;  // Beside 16-bit inputs, it takes two.
      const int rows[2] = {staged_row(place().row(0)), staged_row(place().row(1))};
#pragma unroll
      for (int first = 0; first < Scores::kCount; first += kInBuffer) {
        const auto& staged = block_.biases[block_.bias_ring.wait_full(counts_.biases)];
#pragma unroll
        for (int i = 0; i < kInBuffer; i += 2) {
          const float2 bias = staged.floats(rows[tile::half_of(i)], tile::lane_column() + tile::column_of(i));
          use(first + i, bias.x);
          use(first + i + 1, bias.y);
        }
        block_.bias_ring.release(counts_.biases++);
      }
    } else if constexpr (kType != DType::f32) {
      const auto& staged = block_.biases[block_.bias_ring.wait_full(counts_.biases)];
      const int row = staged_row(16 * warp_ + tile::lane_index() % 16);
#pragma unroll
      for (int block = 0; block < kKeyTile / 16; ++block) {
        uint32_t pairs[4];
        ptx::load_matrices(pairs, staged.address(row, 16 * block + tile::lane_index() / 16 * 8));
        tile::read_bias_block<kType>(block, pairs, use);
      }
      block_.bias_ring.release(counts_.biases++);
    }
  }

  const ForwardArgs& args_;
  Block& block_;
  const int warp_;  // See RowPlace for these two.
  const int share_;
  const PingPong<Block::kQueryTile / 64> ping_pong_;
  const Products<kType, Block::kPieces> products_;
  ForwardCounts counts_;
  tile::Alibi alibi_{};  // Of the item's first key.
};

template <class Block>
SDPA_DEVICE void run_forward_block(const ForwardArgs& args) {
  Block& block = *reinterpret_cast<Block*>(ptx::unclustered_shared_memory());
  if (ptx::shared_address(&block) != ptx::shared_address(ptx::dynamic_shared_memory())) __trap();
  start_block(block, args);
  constexpr bool kHoldsWideValues = Block::kValueDim == 256 && !Block::kChunked && !Block::kLatent;
  constexpr int kProducerRegisters = Block::kWarpgroups == 3 ? 32
                                     : kHoldsWideValues      ? 24
                                                             : 40;  // What the consumers leave.
  Block::Threads::template run<kProducerRegisters>(
      [&](int warp) {
        if (warp == 0) ForwardProducer<Block>(args, block).run();
      },
      [&](int warp) { ForwardConsumer<Block>(args, block, warp).run(); });
}

template <class Block>
__global__ void __launch_bounds__(Block::Threads::kThreads, Block::kBlocks)
    forward_kernel(const __grid_constant__ ForwardArgs args) {
  if constexpr (Block::kType == DType::f32) {
    ptx::wait_for_previous_kernel();
    if (args.inputs.pieces && uniform(*args.inputs.pieces) == tile::kFp16x2) {
      return run_forward_block<typename Block::Fp16x2>(args);
    }
  }
  run_forward_block<Block>(args);
}

template <int kVariant>
void launch_forward(const ForwardArgs& args, const cuda::Context& context) {
  with_type_and_form<plan::kForwardVariants, kVariant>(args, [&]<DType kType, bool kCommon>() {
    using Block = ForwardBlock<kVariant, kType, kCommon>;
    constexpr int kBytes = larger(sizeof(Block), sizeof(typename Block::Fp16x2));
    static_assert((kBytes + 1024) * Block::kBlocks <= 228 * 1024, "the variant exceeds shared memory");
    cuda::launch_early<forward_kernel<Block>>({args.plan.schedule.blocks, Block::Threads::kThreads, kBytes}, args,
                                              context);
  });
}

template void launch_forward<SDPA_VARIANT>(const ForwardArgs&, const cuda::Context&);

}  // namespace sdpa_memeff::hopper
