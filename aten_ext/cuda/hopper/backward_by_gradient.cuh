// The backward pass for 16-bit heads of up to 256 channels without a bias, in which each of three warpgroups makes one
// gradient:
//
//   values    S = K Q^T     P = exp(S - logsumexp)    dV += P dO     hands P on, in fp32
//   keys      dP = V dO^T   dS = P (dP - delta)       dK += dS Q     puts dS in shared memory
//   queries   dQ = dS^T K, 64 channels at a time, from its registers to the sum in global memory
//
// A tile of dQ takes longer to leave the multiprocessor than a visit's products take, and there is no room to stage it.
// Here only the third warpgroup waits for that.
#pragma once

#include "cuda/hopper/backward_scores.cuh"

namespace sdpa_memeff::hopper {

template <class Block>
class GradientWarpgroup {
  using Step = ScoreGrad<Block>;
  using Scores = typename Step::Scores;
  using Operand = typename Step::Operand;

  // dK or dV. One instruction may not name more registers than a thread has at launch, so it is made in halves.
  static constexpr int kHalf = Block::kChannelHalf;
  using Halves = tile::Accumulator<kHalf>[2];

 public:
  // `warp` counts within the warpgroup.
  SDPA_DEVICE GradientWarpgroup(const BackwardArgs& args, Block& block, int warp)
      : args_(args), block_(block), warp_(warp), step_(args, block, warp) {}

  SDPA_DEVICE void make_values() {
    for_each_item([&](const BackwardItem& item) {
      Halves grads{};
      for_each_visit(item, [&](uint32_t count) { visit_for_values(item, count, grads); });
      store_grad_values<Block>(args_, item, step_.first_key(), 0, grads[0]);
      store_grad_values<Block>(args_, item, step_.first_key(), kHalf, grads[1]);
    });
  }

  SDPA_DEVICE void make_keys() {
    for_each_item([&](const BackwardItem& item) {
      Halves grads{};
      for_each_visit(item, [&](uint32_t count) { visit_for_keys(item, count, grads); });
      store_grad_keys<Block>(args_, item, step_.first_key(), 0, grads[0]);
      store_grad_keys<Block>(args_, item, step_.first_key(), kHalf, grads[1]);
    });
  }

  SDPA_DEVICE void make_queries() {
    for_each_item([&](const BackwardItem& item) {
      for_each_visit(item, [&](uint32_t count) { visit_for_queries(item, count); });
    });
  }

 private:
  template <class Use>
  SDPA_DEVICE void for_each_item(Use use) {
    for (;; block_.items.release(counts_.items++)) {
      const BackwardItem& item = block_.items.receive(counts_.items);
      if (uniform(item.visits) < 0) break;
      use(item);
    }
  }

  template <class Use>
  SDPA_DEVICE void for_each_visit(const BackwardItem& item, Use use) {
    const int visits = uniform(item.visits);
    if (visits == 0) return;
    block_.key_ring.wait_full(counts_.keys);
#pragma unroll 1
    for (int left = visits; left > 0; --left) use(counts_.queries++);
    block_.key_ring.release_unfenced(counts_.keys++);
  }

  SDPA_DEVICE int key_stage() const { return block_.key_ring.stage(counts_.keys); }

  SDPA_DEVICE void visit_for_values(const BackwardItem& item, uint32_t count, Halves& grad_values) {
    const int stage = block_.query_ring.wait_full(count);
    const Visit& visit = block_.visits[stage];
    const int flags = visit.flags;
    const typename Step::Logsumexps logsumexp(block_.stats[stage].logsumexp);
    Scores weights;
    products_.template start<Block::kHeadDim>(weights, rows_of(block_.keys[key_stage()]),
                                              rows_of(block_.queries[stage]));
    const auto kept = step_.find_kept(item, visit);
    const auto& grad_out = block_.grads[block_.grad_ring.wait_full(count)];
    const auto derivative = step_.weigh(item, visit, flags, stage, logsumexp, {}, weights);

    Scores factors = weights;
    step_.apply(derivative, factors);
    block_.handover->send(count, factors);
    Operand operand;
    step_.drop(weights, kept, operand);
    add_over_queries(grad_values, operand, grad_out);
    block_.query_ring.release(count);
    finish<0>(grad_values[0], grad_values[1]);
    block_.grad_ring.release_unfenced(count);
  }

  SDPA_DEVICE void visit_for_keys(const BackwardItem& item, uint32_t count, Halves& grad_keys) {
    Scores grads;
    products_.template start<Block::kValueDim>(grads, rows_of(block_.values[key_stage()]),
                                               rows_of(block_.grads[block_.grad_ring.wait_full(count)]));
    const int stage = block_.query_ring.wait_full(count);
    const Visit& visit = block_.visits[stage];
    const auto kept = step_.find_kept(item, visit);
    const typename Step::QueryStats delta(block_.stats[stage].delta);
    const int score_stage = block_.score_ring.wait_empty(count);
    if (warp_ == 0 && ptx::elect_one()) block_.scored_visits[score_stage] = visit;
    __syncwarp();
    finish<0>(grads);
    block_.grad_ring.release_unfenced(count);

    step_.subtract_delta(kept, delta, grads);
    pin(grads);  // Or it waits for P.
    grads.scale_each(block_.handover->template receive<Scores>(count));
    Operand operand;
    operand.assign(grads);
    step_.write(block_.scores[score_stage], operand);
    add_over_queries(grad_keys, operand, block_.queries[stage]);
    ptx::fence_async_shared();
    warp_arrive(block_.score_ring.full[score_stage]);
    finish<0>(grad_keys[0], grad_keys[1]);
    block_.query_ring.release_unfenced(count);
  }

  // write_grad_query() finds a strip by its warp, so each part counts as a further warpgroup.
  SDPA_DEVICE void visit_for_queries(const BackwardItem& item, uint32_t count) {
    const int stage = block_.score_ring.wait_full(count);
    const Visit visit = block_.scored_visits[stage];
    const int flags = wait_for_dq_writer(args_, block_, visit.flags, count);
#pragma unroll 1
    for (int part = 0; part < Block::kDqParts; ++part) {
      tile::Accumulator<Block::kDqChannels> grads;
      products_.template start<Block::kKeyTile>(grads, rows_of(block_.scores[stage]),
                                                columns_of(block_.keys[key_stage()], Block::dq_channel(part)));
      finish<0>(grads);
      if (part == Block::kDqParts - 1) block_.score_ring.release_unfenced(count);
      write_grad_query(args_, block_, item, visit, flags, part * kWarpgroupWarps + warp_, count, grads);
    }
  }

  template <class Tile>
  SDPA_DEVICE void add_over_queries(Halves& total, Operand& strip, const Tile& rows) const {
    products_.template add<Block::kQueryTile>(total[0], strip, columns_of(rows));
    products_.template add<Block::kQueryTile>(total[1], strip, columns_of(rows, kHalf));
  }

  const BackwardArgs& args_;
  Block& block_;
  const int warp_;
  const Step step_;
  const Products<Block::kType, 1> products_{};
  BackwardCounts counts_;
};

// What Roles::run does for warpgroups that are all alike.
template <class Block, class MoveData>
SDPA_DEVICE void run_by_gradient(const BackwardArgs& args, Block& block, MoveData move_data) {
  constexpr int kForValues = 216, kForKeys = 208, kForQueries = 64;  // Registers.
  static_assert(kForValues + kForKeys + kForQueries + Block::kProducerRegisters == 65536 / kWarpgroupThreads);
  const auto warp = [] { return uniform(threadIdx.x / 32) & 3; };
  const int warpgroup = uniform(threadIdx.x / kWarpgroupThreads);
  if (warpgroup == 3) {
    ptx::shrink_registers<Block::kProducerRegisters>();
    move_data(warp());
  } else if (warpgroup == 2) {
    ptx::shrink_registers<kForQueries>();
    GradientWarpgroup<Block>(args, block, warp()).make_queries();
  } else if (warpgroup == 1) {
    ptx::grow_registers<kForKeys>();
    GradientWarpgroup<Block>(args, block, warp()).make_keys();
  } else {
    ptx::grow_registers<kForValues>();
    GradientWarpgroup<Block>(args, block, warp()).make_values();
  }
  __syncwarp();
}

}  // namespace sdpa_memeff::hopper
