// How a forward consumer's rows leave its registers: as the output and the logsumexp, as one key split's share of them,
// or as the low part of a large logsumexp, for a backward pass.
#pragma once

#include "cuda/hopper/forward_item.cuh"
#include "cuda/hopper/shared_tile.cuh"
#include "cuda/passes/row_stats.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/tile/softmax.cuh"
#include "cuda/tile/store.cuh"

namespace sdpa_memeff::hopper {

// A row of the tile is query `row % rows_per_head` of head `row / rows_per_head`, both counted from the item's first.
template <class Block>
struct RowPlace {
  const plan::HopperForward& plan;
  int warp;   // Among those that have other rows.
  int share;  // Of a latent variant's channels.

  SDPA_DEVICE int slice(const ForwardItem& item) const { return Block::kLatent ? share : item.slice; }
  SDPA_DEVICE int row(int half) const { return 16 * warp + tile::lane_row() + 8 * half; }
  SDPA_DEVICE int head_in_tile(int row) const { return plan.rows_per_head.quotient(row); }
  SDPA_DEVICE int query_in_tile(int row) const { return plan.rows_per_head.remainder(row); }
  // A row that is left over has the last head.
  SDPA_DEVICE int head(const ForwardItem& item, int half) const {
    return item.head + smaller(head_in_tile(row(half)), plan.heads_per_item - 1);
  }
  SDPA_DEVICE int query(const ForwardItem& item, int half) const {
    return item.query_tile * Block::kQueryTile + query_in_tile(row(half));
  }
};

template <class Block>
class ForwardEpilogue {
  static constexpr DType kType = Block::kType;
  using Output = tile::Accumulator<Block::kValueDim>;
  using Staging = typename Block::QueryTile;

 public:
  SDPA_DEVICE ForwardEpilogue(const ForwardArgs& args, RowPlace<Block> place) : args_(args), place_(place) {}

  // The output passes through `staging`, if there is one.
  SDPA_DEVICE void store(const ForwardItem& item, const RowTotal (&totals)[2], Output& output,
                         const Staging* staging) const {
    Row rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = place_.query(item, half);
      const bool exists =
          place_.head_in_tile(place_.row(half)) < args_.plan.heads_per_item && query < item.sequence.queries;
      rows[half] = {place_.head(item, half), query, exists, totals[half]};
    }
    if (args_.plan.epilogue == plan::Epilogue::split_k) {
      store_partial(item, rows, output);
    } else if (!Block::kPlain && args_.plan.epilogue == plan::Epilogue::lse_low) {
      store_lse_low(item, rows);
    } else {
      const RowResult results[2] = {finish(item, rows[0]), finish(item, rows[1])};
      output.scale_rows({results[0].factor, results[1].factor});
      if (staging) {
        stage_output(item, output, *staging);
      } else {
        store_output(item, rows, output);
      }
      if (args_.params.logsumexp && place_.slice(item) == 0) store_logsumexp(item, rows, results);
    }
  }

 private:
  struct Row {
    int head;
    int query;
    bool exists;  // False past the sequence's end, and for the rows left over when heads share a tile.
    RowTotal total;
  };

  SDPA_DEVICE Problem problem() const { return problem_of<Block>(args_); }

  SDPA_DEVICE RowResult finish(const ForwardItem& item, const Row& row) const {
    return finish_row(row.total, problem(), item.batch, row.head);
  }

  SDPA_DEVICE void store_output(const ForwardItem& item, const Row (&rows)[2], const Output& output) const {
    const int first_column = place_.slice(item) * Block::kValueDim;
    const auto address = [&](const Row& row) {
      auto* start = args_.params.out.template row<tile::Element<kType>>(item.batch, row.head,
                                                                        item.sequence.query_start + row.query);
      return row.exists ? start + first_column : nullptr;
    };
    tile::store_rows<kType>(output, {address(rows[0]), address(rows[1])}, problem().value_dim - first_column);
  }

  // Only this warp's products read these rows of Q, and they have ended.
  SDPA_DEVICE void stage_output(const ForwardItem& item, const Output& output, const Staging& staging) const {
    if constexpr (Block::kCanStageOutput) {
      static_assert(Block::kValueDim <= Block::kHeadDim, "the output must fit Q's buffer");
      const int first_row = 16 * place_.warp, lane = tile::lane_index();
      tile::Operand<kType, Block::kValueDim> packed;
      packed.assign(output);
#pragma unroll
      for (int block = 0; block < Block::kValueDim / 16; ++block) {
        ptx::store_matrices(staging.address(first_row + lane % 16, 16 * block + lane / 16 * 8),
                            packed.blocks[0][block]);
      }
      ptx::fence_async_shared();
      __syncwarp();
      if (!ptx::elect_one()) return;
      staging.store(args_.out,
                    {args_.out.origin(item.batch), item.head, item.query_tile * Block::kQueryTile + first_row},
                    first_row);
      ptx::bulk_commit();
    }
  }

  SDPA_DEVICE void store_logsumexp(const ForwardItem& item, const Row (&rows)[2], const RowResult (&results)[2]) const {
    const StatView& logsumexp = args_.params.logsumexp;
    const bool is_lower = tile::lane_index() % 2;  // Two lanes of the quad for each.
    const Row row = is_lower ? rows[1] : rows[0];
    if (!row.exists) return;
    float* to = logsumexp.row(item.batch, row.head, item.sequence.query_start);
    const RowResult result = is_lower ? results[1] : results[0];
    to[row.query] = result.logsumexp(args_.params.empty_logsumexp);
    if (row.query > 0 || problem().varlen) return;
#pragma unroll 1
    for (int at = problem().queries + tile::lane_index() % 4 / 2; at < logsumexp.length; at += 2) to[at] = INFINITY;
  }

  SDPA_DEVICE void store_partial(const ForwardItem& item, const Row (&rows)[2], const Output& output) const {
    const int first_column = place_.slice(item) * Block::kValueDim;
    float* addresses[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row& row = rows[half];
      if (!row.exists) continue;
      const int64_t index = args_.partial.part(problem(), item.batch, row.head, row.query, item.split);
      addresses[half] = args_.partial.outputs + index * problem().value_dim + first_column;
      if (tile::lane_column() == 0) args_.partial.totals[index] = row.total;
    }
    tile::store_rows<DType::f32>(output, addresses, problem().value_dim - first_column);
  }

  SDPA_DEVICE void store_lse_low(const ForwardItem& item, const Row (&rows)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row& row = rows[half];
      if (!row.exists || tile::lane_column() != 0) continue;
      passes::refine_row(args_.refined, problem(), row.total, item.batch, row.head, item.sequence.query_start,
                         row.query);
    }
  }

  const ForwardArgs& args_;
  const RowPlace<Block> place_;
};

}  // namespace sdpa_memeff::hopper
