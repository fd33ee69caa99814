// The backward pass on Hopper.
//
// A block owns a tile of keys and walks over the queries that see them, so dK and dV stay in registers. It computes the
// scores transposed, keys down and queries across, which lets P and dS feed those two products from registers:
//
//   S = K Q^T     P = exp(S - logsumexp)     dV += P dO
//   dP = V dO^T   dS = P (dP - delta)        dK += dS Q      dQ = dS^T K
//
// dS also goes through shared memory, for dQ, which is added to a sum in global memory: one that the blocks share, or
// the block's own if it takes all the keys in turn (backward_epilogue.cuh, backward_dq_writer.cuh).
#pragma once

#include "cuda/hopper/backward_by_gradient.cuh"
#include "cuda/hopper/backward_producer.cuh"
#include "cuda/hopper/kernel.cuh"
#include "cuda/launch.cuh"

namespace sdpa_memeff::hopper {

template <class Block>
class BackwardConsumer {
  static constexpr DType kType = Block::kType;
  static constexpr bool kWide = Block::kWide;

  using Step = ScoreGrad<Block>;
  using Scores = typename Step::Scores;
  using Operand = typename Step::Operand;
  using Bits = typename Step::Bits;
  using Logsumexps = typename Step::Logsumexps;
  using QueryStats = typename Step::QueryStats;
  using GradKeys = tile::Accumulator<Block::kDkChannels>;
  using GradValues = tile::Accumulator<Block::kDvChannels>;

  // What a visit needs from shared memory as soon as it has started its first products.
  struct Arrival {
    int flags;
    Logsumexps logsumexp;
  };

 public:
  SDPA_DEVICE BackwardConsumer(const BackwardArgs& args, Block& block, int warp)
      : args_(args),
        block_(block),
        warp_(warp),
        step_(args, block, warp),
        ping_pong_(warp / 4),
        products_{args.plan.arithmetic == plan::Arithmetic::bf16x2} {}

  SDPA_DEVICE void run() {
    for (;; block_.items.release(counts_.items++)) {
      const BackwardItem& item = block_.items.receive(counts_.items);
      const int visits = uniform(item.visits);
      if (visits < 0) break;

      GradKeys grad_keys;
      GradValues grad_values;
      grad_keys.clear();
      grad_values.clear();
      if constexpr (Block::kChunked) {
#pragma unroll 1
        for (int left = visits; left > 0; --left) visit_chunked(item, grad_keys, grad_values);
      } else if (visits > 0) {
        block_.key_ring.wait_full(counts_.keys);
        visit_all(item, visits, grad_keys, grad_values);
        block_.key_ring.release_unfenced(counts_.keys++);
      }

      store_grad_keys<Block>(args_, item, step_.first_key(), first_channel(Block::kDkChannels), grad_keys);
      store_grad_values<Block>(args_, item, step_.first_key(), first_channel(Block::kDvChannels), grad_values);
    }
  }

 private:
  SDPA_DEVICE Problem problem() const { return problem_of<Block>(args_); }

  // Where this warpgroup's part of dK or dV starts.
  SDPA_DEVICE int first_channel(int channels) const { return kWide ? warp_ / 4 * channels : 0; }

  SDPA_DEVICE void visit_all(const BackwardItem& item, int visits, GradKeys& grad_keys, GradValues& grad_values) {
    if constexpr (Block::kLean) {
      Arrival next = receive_queries(counts_.queries);
#pragma unroll 1
      for (int left = visits; left > 0; --left) visit_lean(item, next, left > 1, grad_keys, grad_values);
    } else {
#pragma unroll 1
      for (int left = visits; left > 0; --left) {
        if constexpr (Block::kInHalves) {
          visit_in_halves(item, grad_keys, grad_values);
        } else {
          visit_queries(item, grad_keys, grad_values);
        }
      }
    }
  }

  // ---- The four schedules

  // Each step's arithmetic runs while the tensor cores work on the product started before it. While they do, they take
  // most of shared memory's bandwidth, so what a step reads from there is asked for well ahead. The statistics and the
  // bias, which travel with the queries, are all loaded before dS is shared, whose fence therefore covers them.
  SDPA_DEVICE void visit_queries(const BackwardItem& item, GradKeys& grad_keys, GradValues& grad_values) {
    const uint32_t count = counts_.queries++, ds_count = Block::count_of_ds(count);
    const int key_stage = block_.key_ring.stage(counts_.keys), my_keys = step_.first_key() / 64 * 64;
    const auto& keys = block_.keys[key_stage];
    const int stage = block_.query_ring.wait_full(count);
    const auto& queries = block_.queries[stage];
    // Registers are short, so this is read as needed; but fp32 gives up the stage before it is done.
    std::conditional_t<kType == DType::f32, const Visit, const Visit&> visit = block_.visits[stage];
    const int flags = visit.flags;
    const Logsumexps logsumexp(block_.stats[stage].logsumexp + step_.first_query());

    Scores weights, grads;
    products_.template start<Block::kHeadDim>(weights, rows_of(keys, my_keys), rows_of(queries, step_.first_query()));
    const Scores bias = step_.load_bias(item, visit);
    const auto& grad_out = block_.grads[block_.grad_ring.wait_full(count)];
    products_.template start<Block::kValueDim>(grads, rows_of(block_.values[key_stage], my_keys),
                                               rows_of(grad_out, step_.first_query()));
    resume_grad_query(args_, block_, item, visit, flags, warp_);
    const Bits kept = step_.find_kept(item, visit);
    const auto derivative = step_.weigh(item, visit, flags, stage, logsumexp, bias, weights);

    const QueryStats delta(block_.stats[stage].delta + step_.first_query());
    if constexpr (kType == DType::f32) {  // The pieces of P leave no room for P itself while dV runs.
      finish<0>(grads);
      step_.to_score_grads(weights, kept, delta, grads);
      write_grad_bias<Block>(args_, item.sequence, step_.place_of(item, visit), grads);
      step_.apply(derivative, grads);
    }
    Operand operand;
    step_.drop(weights, kept, operand);
    if constexpr (kType != DType::f32) step_.apply(derivative, weights);  // Which frees its registers.
    if constexpr (kWide) step_.share(ds_count - 1, operand);
    if constexpr (kType == DType::f32 && !kWide) {
      ping_pong_.take();
      products_.template add<Block::kQueryTile>(grad_values, operand, columns_of(grad_out), [&] { ping_pong_.pass(); });
    } else {
      add_over_queries(grad_values, ds_count - 1, operand, grad_out);
    }

    if constexpr (kType != DType::f32) {
      finish<1>(grads);
      step_.to_score_grads(weights, kept, delta, grads);
    }
    Operand grad_operand;
    grad_operand.assign(grads);
    if constexpr (kWide) finish_grad_values(count, grad_values);  // Frees the tile that dS may need.
    step_.share(ds_count, grad_operand);
    // Of an fp32 bias. After the fence in share(), which would wait for these writes.
    if constexpr (Block::kStagesBias) write_grad_bias<Block>(args_, item.sequence, step_.place_of(item, visit), grads);
    if constexpr (!kWide) finish_grad_values(count, grad_values);

    // dQ leaves while dK runs. In fp32 nothing overlaps, and dK goes first to free Q's buffer sooner.
    if constexpr (kType == DType::f32) {
      add_over_queries(grad_keys, ds_count, grad_operand, queries);
      block_.query_ring.release_unfenced(count);
    }
    tile::Accumulator<Block::kDqChannels> grad_queries;
    const auto& score_grads = block_.scores[block_.score_ring.wait_full(ds_count)];
    ping_pong_.take();
    products_.template start<Block::kKeyTile>(grad_queries, rows_of(score_grads, Block::dq_row(warp_ / 4)),
                                              columns_of(keys, Block::dq_channel(warp_ / 4)));
    if constexpr (kType != DType::f32) add_over_queries(grad_keys, ds_count, grad_operand, queries);
    ping_pong_.pass();
    finish<kType == DType::f32 ? 0 : 1>(grad_queries);
    const int dq_flags = wait_for_dq_writer(args_, block_, flags, count);
    write_grad_query(args_, block_, item, visit, dq_flags, warp_, count, grad_queries);
    if constexpr (kType != DType::f32) {
      finish<0>(grad_keys);
      block_.query_ring.release_unfenced(count);
    }
    block_.score_ring.release_unfenced(ds_count);
  }

  // The same steps with fewer trips to shared memory between the products: the warpgroups meet at named barriers, and
  // `next` is fetched before dQ's stores can hold it up. dV starts only after dS, which leaves the registers for that.
  SDPA_DEVICE void visit_lean(const BackwardItem& item, Arrival& next, bool has_next, GradKeys& grad_keys,
                              GradValues& grad_values) {
    const uint32_t count = counts_.queries++;
    const int key_stage = block_.key_ring.stage(counts_.keys), stage = block_.query_ring.stage(count);
    const auto& keys = block_.keys[key_stage];
    const auto& queries = block_.queries[stage];
    const auto& grad_out = block_.grads[block_.grad_ring.stage(count)];
    const Visit& visit = block_.visits[stage];
    const int flags = next.flags, my_keys = warp_ / 4 * 64;

    Scores weights, grads;
    products_.template start<Block::kHeadDim>(weights, rows_of(keys, my_keys), rows_of(queries));
    products_.template start<Block::kValueDim>(grads, rows_of(block_.values[key_stage], my_keys), rows_of(grad_out));
    resume_grad_query(args_, block_, item, visit, flags, warp_);
    const auto derivative = step_.weigh(item, visit, flags, stage, next.logsumexp, {}, weights);

    const QueryStats delta(block_.stats[stage].delta);
    Operand operand, grad_operand;
    if constexpr (Block::kPlain) operand.assign(weights);
    finish<0>(grads);
    step_.to_score_grads(weights, {}, delta, grads);
    step_.apply(derivative, grads);
    grad_operand.assign(grads);
    if constexpr (!Block::kPlain) operand.assign(weights);  // Only now has the derivative freed its registers.

    // The other warpgroup had finished with this buffer when it took its turn in the previous visit.
    const int score_stage = block_.score_ring.stage(count);
    const auto& score_grads = block_.scores[score_stage];
    if (Block::has_bias_writer(args_)) block_.score_ring.wait_empty(count);
    step_.write(score_grads, grad_operand);
    products_.template add<Block::kQueryTile>(grad_values, operand, columns_of(grad_out));
    ptx::fence_async_shared();
    if (Block::has_bias_writer(args_)) warp_arrive(block_.score_ring.full[score_stage]);

    tile::Accumulator<Block::kDqChannels> grad_queries;
    start_in_turn(warp_ / 4, [&] {
      products_.template start<Block::kKeyTile>(grad_queries, rows_of(score_grads, Block::dq_row(warp_ / 4)),
                                                columns_of(keys, Block::dq_channel(warp_ / 4)));
      products_.template add<Block::kQueryTile>(grad_keys, grad_operand, columns_of(queries));
    });
    finish<2>(grad_values);
    block_.grad_ring.release_unfenced(count);
    const int dq_flags = wait_for_dq_writer(args_, block_, flags, count);
    if (has_next) next = receive_queries(count + 1);
    finish<1>(grad_queries);
    write_grad_query(args_, block_, item, visit, dq_flags, warp_, count, grad_queries);
    finish<0>(grad_keys);
    block_.query_ring.release_unfenced(count);
  }

  // The same steps for 32 queries at a time, and then dQ for all 64, in thirds that each lie within a block of K.
  SDPA_DEVICE void visit_in_halves(const BackwardItem& item, GradKeys& grad_keys, GradValues& grad_values) {
    const uint32_t count = counts_.queries++;
    const int key_stage = block_.key_ring.stage(counts_.keys), my_keys = warp_ / 4 * 64;
    const int stage = block_.query_ring.wait_full(count);
    const auto& keys = block_.keys[key_stage];
    const auto& queries = block_.queries[stage];
    const auto& grad_out = block_.grads[block_.grad_ring.wait_full(count)];
    const Visit& visit = block_.visits[stage];
    const int flags = visit.flags;
    resume_grad_query(args_, block_, item, visit, flags, warp_);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Step step(args_, block_, warp_, half);
      const int first = step.first_query();
      const Logsumexps logsumexp(block_.stats[stage].logsumexp + first);
      Scores weights, grads;
      products_.template start<Block::kHeadDim>(weights, rows_of(keys, my_keys), rows_of(queries, first));
      products_.template start<Block::kValueDim>(grads, rows_of(block_.values[key_stage], my_keys),
                                                 rows_of(grad_out, first));
      const Bits kept = step.find_kept(item, visit);
      step.weigh(item, visit, flags, stage, logsumexp, {}, weights);

      const QueryStats delta(block_.stats[stage].delta + first);
      Operand operand, grad_operand;
      step.drop(weights, kept, operand);
      products_.template add<Block::kScoreQueries>(grad_values, operand, columns_of(grad_out, 0, first));
      finish<1>(grads);
      step.to_score_grads(weights, kept, delta, grads);
      grad_operand.assign(grads);
      step.share(count, grad_operand);
      finish<0>(grad_values);
      if (half == 1) block_.grad_ring.release_unfenced(count);
      products_.template add<Block::kScoreQueries>(grad_keys, grad_operand, columns_of(queries, 0, first));
    }

    const auto& score_grads = block_.scores[block_.score_ring.wait_full(count)];
    finish<0>(grad_keys);
    tile::Accumulator<Block::kDqChannels / 3> thirds[3];
    ping_pong_.take();
#pragma unroll
    for (int third = 0; third < 3; ++third) {
      products_.template start<Block::kKeyTile>(
          thirds[third], rows_of(score_grads),
          columns_of(keys, Block::dq_channel(warp_ / 4) + third * Block::kDqChannels / 3));
    }
    ping_pong_.pass();
    finish<0>(thirds[0], thirds[1], thirds[2]);
    block_.score_ring.release_unfenced(count);
    auto grad_queries = tile::side_by_side(thirds);
    const int dq_flags = wait_for_dq_writer(args_, block_, flags, count);
    write_grad_query(args_, block_, item, visit, dq_flags, warp_, count, grad_queries);
    block_.query_ring.release_unfenced(count);
  }

  // For heads too wide for shared memory. The L2 cache sets the pace, and the producer runs ahead during the
  // arithmetic.
  SDPA_DEVICE void visit_chunked(const BackwardItem& item, GradKeys& grad_keys, GradValues& grad_values) {
    const uint32_t count = counts_.queries++, ds_count = Block::count_of_ds(count);
    const int stage = block_.query_ring.wait_full(count);
    const Visit visit = block_.visits[stage];
    const Scores bias = step_.load_bias(item, visit);
    Scores weights = sum_over_chunks(problem().head_dim), grads = sum_over_chunks(problem().value_dim);

    const auto& stats = block_.stats[stage];
    const Bits kept = step_.find_kept(item, visit);
    const auto derivative =
        step_.weigh(item, visit, visit.flags, stage, Logsumexps(stats.logsumexp + step_.first_query()), bias, weights);
    step_.to_score_grads(weights, kept, QueryStats(stats.delta + step_.first_query()), grads);
    block_.query_ring.release(count);

    Operand operand;
    step_.drop(weights, kept, operand);
    step_.share(ds_count - 1, operand);
    if (uniform(item.slice) == 0) write_grad_bias<Block>(args_, item.sequence, step_.place_of(item, visit), grads);
    add_chunks(item, grad_values, columns_of(block_.scores[block_.score_ring.wait_full(ds_count - 1)]),
               problem().value_dim);
    block_.score_ring.release_unfenced(ds_count - 1);

    step_.apply(derivative, grads);
    operand.assign(grads);
    step_.share(ds_count, operand);
    const auto& score_grads = block_.scores[block_.score_ring.wait_full(ds_count)];
    add_chunks(item, grad_keys, columns_of(score_grads), problem().head_dim);
    tile::Accumulator<Block::kDqChannels> grad_queries;
    grad_queries.clear();
    add_chunks(item, grad_queries, rows_of(score_grads), problem().head_dim);
    block_.score_ring.release_unfenced(ds_count);
    const int dq_flags = wait_for_dq_writer(args_, block_, visit.flags, count);
    write_grad_query(args_, block_, item, visit, dq_flags, warp_, count, grad_queries);
  }

  // ---- The steps

  // Waits for the Q and the dO of the block's `count`-th visit.
  SDPA_DEVICE Arrival receive_queries(uint32_t count) {
    const int stage = block_.query_ring.wait_full(count);
    const Arrival arrival{block_.visits[stage].flags, Logsumexps(block_.stats[stage].logsumexp)};
    block_.grad_ring.wait_full(count);
    return arrival;
  }

  // K Q^T or V dO^T. Each chunk of channels is a product of its own, as in the forward pass.
  SDPA_DEVICE Scores sum_over_chunks(int channels) {
    Scores sums;
    sums.clear();
#pragma unroll 1
    for (; channels > 0; channels -= kBoxColumns) {
      const auto& [keys, queries] = block_.chunks[block_.chunk_ring.wait_full(counts_.chunks)];
      products_.template add<kBoxColumns>(sums, rows_of(keys), rows_of(queries, step_.first_query()));
      finish<0>(sums);
      block_.chunk_ring.release_unfenced(counts_.chunks++);
    }
    return sums;
  }

  // total += scores * (this warpgroup's half of the item's slice of the next tensor, which has `channels` in all).
  template <class SharedScores>
  SDPA_DEVICE void add_chunks(const BackwardItem& item, tile::Accumulator<Block::kChannelHalf>& total,
                              SharedScores scores, int channels) {
    const int left = channels - uniform(Block::slice_start(item));
#pragma unroll
    for (int channel = 0; channel < Block::kChannelHalf; channel += kBoxColumns) {
      if (channel >= left) break;
      const auto& chunk = block_.chunks[block_.chunk_ring.wait_full(counts_.chunks)][warp_ / 4];
      if (first_channel(Block::kChannelHalf) + channel < left) {
        tile::Accumulator<kBoxColumns> term;
        products_.template start<64>(term, scores, columns_of(chunk));
        finish<0>(term);
        total.add(term, channel);
      }
      block_.chunk_ring.release_unfenced(counts_.chunks++);
    }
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
    block_.grad_ring.release_unfenced(count);
    if constexpr (kWide) block_.score_ring.release_unfenced(Block::count_of_ds(count) - 1);
  }

  const BackwardArgs& args_;
  Block& block_;
  const int warp_;
  const Step step_;
  const PingPong<Block::kChunked || Block::kLean ? 1 : 2> ping_pong_;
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
  if constexpr (Block::kByGradient) {
    run_by_gradient(args, block, move_data);
  } else {
    Block::Threads::template run<Block::kProducerRegisters>(
        move_data, [&](int warp) { BackwardConsumer<Block>(args, block, warp).run(); });
  }
}

template <int kVariant>
void launch_backward(const BackwardArgs& args, const cuda::Context& context) {
  with_type_and_form<plan::kBackwardVariants, kVariant>(args, [&]<DType kType, bool kCommon>() {
    cuda::with_form<plan::kBackwardVariants[kVariant].has_lean_form()>(args.plan.lean, [&]<bool kLean>() {
      using Block = BackwardBlock<kVariant, kType, kCommon, kLean>;
      static_assert(sizeof(Block) <= 227 * 1024, "the variant exceeds shared memory");
      cuda::launch_early<backward_kernel<Block>>({args.plan.schedule.blocks, Block::Threads::kThreads, sizeof(Block)},
                                                 args, context);
    });
  });
}

template void launch_backward<SDPA_VARIANT>(const BackwardArgs&, const cuda::Context&);

}  // namespace sdpa_memeff::hopper
