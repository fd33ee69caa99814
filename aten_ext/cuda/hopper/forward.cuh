// The forward pass on Hopper.
//
// Blocks are persistent. One warp loads (forward_producer.cuh); each of the other warpgroups owns 64 queries and keeps
// their scores, weights and output in registers. The warpgroups take turns on the tensor cores, and each works on one
// tile's softmax while its product with the previous tile's values is still running.
#pragma once

#include "cuda/hopper/forward_producer.cuh"
#include "cuda/hopper/kernel.cuh"
#include "cuda/hopper/product.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/tile/bias.cuh"
#include "cuda/tile/dropout.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/store.cuh"

namespace sdpa_memeff::hopper {

template <class Block>
class ForwardConsumer {
  static constexpr DType kType = Block::kType;
  static constexpr int kKeyTile = Block::kKeyTile;

  using Scores = tile::Accumulator<kKeyTile>;
  using Weights = tile::Operand<kType, kKeyTile>;
  using Output = tile::Accumulator<Block::kValueDim>;
  using Softmax = tile::OnlineSoftmax<kType>;
  using Visible = tile::ScoreBits<kKeyTile>;

 public:
  SDPA_DEVICE ForwardConsumer(const ForwardArgs& args, Block& block, int warp)
      : args_(args), block_(block), warp_(warp), turns_(warp / 4), products_{args.inputs.coarse} {}

  SDPA_DEVICE void run() {
    for (;; block_.items.release(counts_.items++)) {
      const ForwardItem& item = block_.items.receive(counts_.items);
      const int visits = uniform(item.visits);
      if (visits < 0) return;

      Output output;
      Softmax softmax;
      output.clear();
      if (visits > 0) {
        block_.query_ring.wait_full(counts_.queries);
        if constexpr (kType == DType::f32) {
          attend_in_sequence(item, visits, softmax, output);
        } else {
          attend_overlapped(item, visits, softmax, output);
        }
      }
      store(item, softmax, output);
    }
  }

 private:
  SDPA_DEVICE const Problem& problem() const { return args_.params.problem; }

  // ---- The two schedules

  SDPA_DEVICE void attend_overlapped(const ForwardItem& item, int visits, Softmax& softmax, Output& output) {
    Scores scores;
    Weights weights;
    Visit visit = take_turn_on_scores(scores);
    turns_.pass();
    weigh<0>(item, visit, scores, softmax);
    weights.assign(scores);

#pragma unroll 1
    for (int left = visits - 1; left > 0; --left) {
      const uint32_t previous = counts_.keys++;
      visit = take_turn_on_scores(scores);
      add_values(previous, weights, output);
      turns_.pass();
      weigh<1>(item, visit, scores, softmax);
      finish<0>(output);
      block_.value_ring.release(previous);
      output.scale_rows(softmax.correction);
      weights.assign(scores);
    }

    block_.query_ring.release(counts_.queries++);
    turns_.take();
    add_values(counts_.keys, weights, output);
    turns_.pass();
    finish<0>(output);
    block_.value_ring.release(counts_.keys++);
  }

  // fp32 has no registers for two tiles, and its products are long enough to cover the other warpgroup's softmax.
  SDPA_DEVICE void attend_in_sequence(const ForwardItem& item, int visits, Softmax& softmax, Output& output) {
#pragma unroll 1
    for (int left = visits; left > 0; --left) {
      Scores scores;
      const Visit visit = take_turn_on_scores(scores);
      turns_.pass();
      weigh<0>(item, visit, scores, softmax);
      if (left == 1) block_.query_ring.release(counts_.queries++);
      Weights weights;
      weights.assign(scores);
      output.scale_rows(softmax.correction);
      add_values(counts_.keys, weights, output);
      block_.value_ring.release(counts_.keys++);
    }
  }

  // ---- The steps

  // Starts Q K^T for the next key tile.
  SDPA_DEVICE Visit take_turn_on_scores(Scores& scores) {
    const int stage = block_.key_ring.wait_full(counts_.keys);
    const Visit visit = block_.visits[stage];
    turns_.take();
    const auto& queries = block_.queries[block_.query_ring.stage(counts_.queries)];
    products_.template start<Block::kHeadDim>(scores, rows_of(queries, warp_ / 4 * 64), rows_of(block_.keys[stage]));
    return visit;
  }

  SDPA_DEVICE void add_values(uint32_t count, Weights& weights, Output& output) {
    products_.template add<kKeyTile>(output, weights, columns_of(block_.values[block_.value_ring.wait_full(count)]));
  }

  // Waits for the scores, behind which kLater products were started, and turns them into weights.
  template <int kLater>
  SDPA_DEVICE void weigh(const ForwardItem& item, const Visit& visit, Scores& scores, Softmax& softmax) {
    const int flags = uniform(visit.flags);
    const bool hides = flags & (Visit::kEdge | Visit::kMasked);
    Visible visible;
    if (hides) visible = find_visible(item, visit);

    finish<kLater>(scores);
    block_.key_ring.release(counts_.keys);

    if constexpr (Block::kScores != plan::Scores::plain) {
      if (flags & Visit::kBiased) {
        add_bias(item, visit, scores);
      } else {
        scores.scale(problem().scale);
      }
    }
    if (hides) visible.select(scores, -INFINITY);
    softmax.step(scores, softmax_scale());
    if (problem().dropout) {
      tile::drop(scores, problem().dropout, item.batch * problem().heads + item.head,
                 item.query_tile * Block::kQueryTile + 16 * warp_, visit.tile * kKeyTile);
    }
  }

  SDPA_DEVICE float softmax_scale() const { return Block::kScores == plan::Scores::plain ? problem().scale : 1.f; }

  // A row of the tile is query `row % rows_per_head` of head `row / rows_per_head`, both counted from the item's first.
  SDPA_DEVICE int my_row(int half) const { return 16 * warp_ + tile::lane_row() + 8 * half; }
  SDPA_DEVICE int head_in_tile(int row) const {
    return args_.plan.heads_per_item > 1 ? row / static_cast<uint32_t>(args_.plan.rows_per_head) : 0;
  }
  SDPA_DEVICE int query_in_tile(int row) const { return row - head_in_tile(row) * args_.plan.rows_per_head; }
  SDPA_DEVICE int my_query(const ForwardItem& item, int half) const {
    return item.query_tile * Block::kQueryTile + query_in_tile(my_row(half));
  }

  SDPA_DEVICE Visible find_visible(const ForwardItem& item, const Visit& visit) const {
    Visible visible;
    if (visit.flags & Visit::kEdge) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        visible.keep_range(half, item.sequence.keys_seen_by(my_query(item, half)), visit.tile * kKeyTile);
      }
    }
    if (visit.flags & Visit::kMasked) {
      const tile::TileSummary& mask = args_.inputs.mask_tiles;
      const uint32_t* bits = mask.bits + mask.index(item.batch, item.head, item.query_tile, visit.tile) *
                                             tile::TileShape{Block::kQueryTile, kKeyTile}.words();
#pragma unroll
      for (int half = 0; half < 2; ++half) visible.keep_summary(half, bits, query_in_tile(my_row(half)));
    }
    return visible;
  }

  SDPA_DEVICE void add_bias(const ForwardItem& item, const Visit& visit, Scores& scores) {
    const ScoreView& bias = problem().bias;
    if constexpr (Block::kStagesBias) {
      const auto& staged = block_.biases[block_.bias_ring.wait_full(counts_.biases)];
      const int row = bias.query_stride ? query_in_tile(16 * warp_ + tile::lane_index() % 16) : 0;
#pragma unroll
      for (int block = 0; block < kKeyTile / 16; ++block) {
        uint32_t pairs[4];
        ptx::load_matrices(pairs, staged.address(row, 16 * block + tile::lane_index() / 16 * 8));
        tile::add_bias_block<kType>(scores, problem().scale, block, pairs);
      }
      block_.bias_ring.release(counts_.biases++);
    } else {
      const int first_key = visit.tile * kKeyTile;
      const auto row = [&](int half) {
        const int query = smaller(my_query(item, half), item.sequence.queries - 1);
        return static_cast<const float*>(bias.data) + bias.offset(item.batch, item.head, query, first_key);
      };
      tile::add_bias<kType>(scores, problem().scale, {row(0), row(1)}, bias.key_stride, item.sequence.keys - first_key);
    }
  }

  // ---- The results

  struct Row {
    int head;
    int query;
    int64_t batch_head;
    bool in_item;      // False for the rows left over when heads share a tile.
    bool in_sequence;  // Implies in_item.
    tile::RowTotal total;
  };

  SDPA_DEVICE void store(const ForwardItem& item, const Softmax& softmax, Output& output) const {
    Row rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int head = item.head + head_in_tile(my_row(half)), query = my_query(item, half);
      const bool in_item = head < item.head + args_.plan.heads_per_item;
      rows[half] = {head,
                    query,
                    item.batch * problem().heads + head,
                    in_item,
                    in_item && query < item.sequence.queries,
                    softmax.total(half, softmax_scale())};
    }
    if (args_.partial.outputs) {
      store_partial(item, rows, output);
    } else if (Block::kScores != plan::Scores::plain && args_.replay.residual) {
      store_residuals(rows);
    } else {
      store_output(item, rows, output);
      if (args_.params.logsumexp && item.slice == 0) store_logsumexp(item, rows);
    }
  }

  SDPA_DEVICE void store_output(const ForwardItem& item, const Row (&rows)[2], Output& output) const {
    const int first_column = item.slice * Block::kValueDim;
    const auto address = [&](const Row& row) {
      auto* start = args_.params.out.template row<tile::Element<kType>>(item.batch, row.head,
                                                                        item.sequence.query_start + row.query);
      return row.in_sequence ? start + first_column : nullptr;
    };
    const float keep_scale = problem().dropout.keep_scale;
    output.scale_rows({rows[0].total.inverse() * keep_scale, rows[1].total.inverse() * keep_scale});
    tile::store_rows<kType>(output, {address(rows[0]), address(rows[1])}, problem().value_dim - first_column);
  }

  SDPA_DEVICE void store_logsumexp(const ForwardItem& item, const Row (&rows)[2]) const {
    const StatView& logsumexp = args_.params.logsumexp;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row& row = rows[half];
      if (!row.in_item || row.query >= problem().queries) continue;
      float* to = logsumexp.row(row.batch_head);
      if (tile::lane_column() == 0) to[row.query] = row.in_sequence ? row.total.logsumexp() : INFINITY;
      if (row.query == 0) {  // Its quad also writes the padding.
#pragma unroll 1
        for (int at = problem().queries + tile::lane_index() % 4; at < logsumexp.length; at += 4) to[at] = INFINITY;
      }
    }
  }

  SDPA_DEVICE void store_partial(const ForwardItem& item, const Row (&rows)[2], const Output& output) const {
    const int first_column = item.slice * Block::kValueDim;
    float* addresses[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row& row = rows[half];
      if (!row.in_sequence) continue;
      const int64_t index = (row.batch_head * problem().queries + row.query) * args_.partial.splits + item.split;
      addresses[half] = args_.partial.outputs + index * problem().value_dim + first_column;
      if (tile::lane_column() == 0) reinterpret_cast<tile::RowTotal*>(args_.partial.totals)[index] = row.total;
    }
    tile::store_rows<DType::f32>(output, addresses, problem().value_dim - first_column);
  }

  SDPA_DEVICE void store_residuals(const Row (&rows)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row& row = rows[half];
      if (!row.in_sequence || tile::lane_column() != 0) continue;
      const float logsumexp = args_.replay.logsumexp.row(row.batch_head)[row.query];
      if (fabsf(logsumexp) > kLargeLogsumexp) {
        args_.replay.residual.row(row.batch_head)[row.query] = row.total.residual(logsumexp);
      }
    }
  }

  const ForwardArgs& args_;
  Block& block_;
  const int warp_;
  const Turns<Block::kWarpgroups> turns_;
  const Products<kType> products_;
  ForwardCounts counts_;
};

template <class Block>
__global__ void __launch_bounds__(Block::Threads::kThreads, Block::kBlocks)
    forward_kernel(const __grid_constant__ ForwardArgs args) {
  Block& block = *reinterpret_cast<Block*>(ptx::dynamic_shared_memory());
  start_block(block, args.inputs);
  // Three consumers leave the producer 32 registers; two leave it 56, or 24 if they hold a 256-wide output.
  constexpr int kProducerRegisters = Block::kWarpgroups == 3 ? 32 : Block::kValueDim == 256 ? 24 : 56;
  Block::Threads::template run<kProducerRegisters>([&] { ForwardProducer<Block>(args, block).run(); },
                                                   [&](int warp) { ForwardConsumer<Block>(args, block, warp).run(); });
}

template <int kVariant>
void launch_forward(const ForwardArgs& args, const cuda::Context& context) {
  with_input_type<plan::kForwardVariants[kVariant].scores>(args.params.problem.dtype, [&]<DType kType> {
    using Block = ForwardBlock<kVariant, kType>;
    static_assert((sizeof(Block) + 1024) * Block::kBlocks <= 228 * 1024, "the variant exceeds shared memory");
    cuda::launch_early<forward_kernel<Block>>({args.plan.schedule.blocks, Block::Threads::kThreads, sizeof(Block)},
                                              args, context);
  });
}

template void launch_forward<SDPA_VARIANT>(const ForwardArgs&, const cuda::Context&);

}  // namespace sdpa_memeff::hopper
