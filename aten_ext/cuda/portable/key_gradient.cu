// The kernel for dK and dV. A block owns a tile of keys and one slice of their gradients, and walks over the queries
// of every head that reads them. Its strips are transposed, so they feed the second products from registers.
#include "cuda/portable/gradient.cuh"
#include "cuda/portable/pipeline.cuh"

namespace sdpa_memeff::portable {
namespace {

// A tile of queries.
struct QueryTile {
  int head;
  int index;
};

template <class C>
struct KeyBlock {
  using Element = tile::Element<C::kType>;

  Place place;
  Sequence sequence;
  Range keys;
  Range query_tiles;

  SDPA_DEVICE KeyBlock(const Scoring& scoring, const Place& place)
      : place(place),
        sequence(scoring.problem.sequence(place.batch)),
        keys{place.tile * C::kRows, smaller((place.tile + 1) * C::kRows, sequence.keys)},
        query_tiles(scoring.ranges.query_tiles(tiles_of(sequence.queries_seeing_any(keys), C::kColumns), place.batch,
                                               place.tile)) {}

  SDPA_DEVICE int key(int row) const { return keys.begin + row; }
  SDPA_DEVICE bool has(int row) const { return key(row) < keys.end; }
  SDPA_DEVICE int first_channel() const { return C::kChunked ? place.slice * C::kSlice : 0; }

  SDPA_DEVICE Strip strip(int head) const {
    const int upper = key(row_in_block(0, fresh_thread_index()));
    return {
        place.batch, sequence, keys, {head, head}, {smaller(upper, keys.end - 1), smaller(upper + 8, keys.end - 1)}};
  }

  // The walk goes through one head's tiles after another's.
  SDPA_DEVICE QueryTile query_tile(const Problem& problem, uint32_t position) const {
    passes::Digits digits{position};
    const int index = query_tiles.begin + digits.take(query_tiles.end - query_tiles.begin);
    return {place.head * problem.group() + static_cast<int>(digits.rest), index};
  }

  SDPA_DEVICE auto walk(const Scoring& scoring, int splits) const {
    const int count = scoring.problem.group() * larger(query_tiles.end - query_tiles.begin, 0);
    return Walk(place.split, count, splits, [&scoring, this](int position) {
      const QueryTile tile = query_tile(scoring.problem, position);
      return scoring.state(place.batch, tile.head, tile.index, place.tile);
    });
  }

  // This block's part of K or V.
  SDPA_DEVICE Rows<C::kType> own_rows(const RowView& view, int channels) const {
    return Rows<C::kType>::of(view, place.batch, place.head, sequence.key_start + keys.begin, keys.end - keys.begin,
                              channels);
  }

  // A tile of Q or dO.
  SDPA_DEVICE Rows<C::kType> query_rows(const RowView& view, QueryTile tile, int channels) const {
    const int first = tile.index * C::kColumns;
    return Rows<C::kType>::of(view, place.batch, tile.head, sequence.query_start + first, sequence.queries - first,
                              channels);
  }

  // Writes one slice of dK or dV: to `partial` if the queries are split, else to `to`, and nowhere if both are absent.
  SDPA_DEVICE void store(const tile::Accumulator<C::kSlice>& from, const KeyGradientArgs& args, const RowView& to,
                         float* partial, int channels) const {
    const Problem& problem = args.scoring.problem;
    if (partial) {
      const auto address = [&](int row) {
        const int64_t part = args.partial.part(problem, place.batch, place.head, key(row), place.split);
        return has(row) ? partial + part * channels + first_channel() : nullptr;
      };
      tile::store_rows<DType::f32>(from, {address(row_in_block(0)), address(row_in_block(1))},
                                   channels - first_channel());
    } else if (to) {
      const auto address = [&](int row) {
        return has(row) ? to.row<Element>(place.batch, place.head, sequence.key_start + key(row)) + first_channel()
                        : nullptr;
      };
      tile::store_rows<C::kType>(from, {address(row_in_block(0)), address(row_in_block(1))},
                                 channels - first_channel());
    }
  }
};

// The statistics of a tile's queries, in shared memory behind the operands.
template <class C>
struct ColumnStats {
  float logsumexp[C::kColumns];
  float delta[C::kColumns];
  float lse_low[C::kColumns];

  SDPA_DEVICE static ColumnStats& get() {
    return *reinterpret_cast<ColumnStats*>(ptx::dynamic_shared_memory() + C::kOperandBytes);
  }

  SDPA_DEVICE void fetch(const passes::RowStats& stats, int batch, int head, int query_start, int first_query) {
    const int column = 4 * threadIdx.x;
    if (column >= C::kColumns) return;
    const int64_t index = stats.delta.offset(batch, head, query_start) + first_query + column;
    ptx::copy_async(ptx::shared_address(logsumexp + column), stats.logsumexp.data + index, true);
    ptx::copy_async(ptx::shared_address(delta + column), stats.delta.data + index, true);
    // Zeros if there is none.
    const bool exists = static_cast<bool>(stats.lse_low);
    ptx::copy_async(ptx::shared_address(lse_low + column), (exists ? stats.lse_low : stats.delta).data + index, exists);
  }

  // Turns finished scores into probabilities, and dP into the scores' gradient.
  SDPA_DEVICE void differentiate(tile::Accumulator<C::kColumns>& scores, tile::Accumulator<C::kColumns>& grad_weights,
                                 float scale, float keep_scale) const {
#pragma unroll
    for (int first = 0; first < scores.kCount; first += 4) {
      const auto pair_of = [&](const float* values) {
        return *reinterpret_cast<const float2*>(values + tile::lane_column() + tile::column_of(first));
      };
      const float2 logsumexps = pair_of(logsumexp), lse_lows = pair_of(lse_low), deltas = pair_of(delta);
      const QueryStats queries[2] = {{logsumexps.x, lse_lows.x, deltas.x}, {logsumexps.y, lse_lows.y, deltas.y}};
#pragma unroll
      for (int i = first; i < first + 4; ++i) {
        scores[i] = queries[i % 2].probability(scores[i], scale);
        grad_weights[i] = queries[i % 2].grad_score(scores[i], grad_weights[i], keep_scale);
      }
    }
  }
};

template <class C>
SDPA_DEVICE void sum_key_gradients(const KeyGradientArgs& args, const KeyBlock<C>& block) {
  const Problem& problem = args.scoring.problem;
  const auto keys = [&] { return block.own_rows(problem.key, problem.head_dim); };
  const auto values = [&] { return block.own_rows(problem.value, problem.value_dim); };
  const auto queries = [&](QueryTile tile) { return block.query_rows(problem.query, tile, problem.head_dim); };
  const auto grads = [&](QueryTile tile) { return block.query_rows(args.grad_out, tile, problem.value_dim); };
  const auto sliced = [&](const Rows<C::kType>& rows) { return rows.from(0, block.first_channel()); };
  const float keep_scale = problem.dropout.checked_keep_scale();
  const bool has_rows = in_whole_warp(block.has(warp_row()));
  ColumnStats<C>& stats = ColumnStats<C>::get();

  Pipeline<C> pipeline(has_rows, args.scoring.arithmetic);
  tile::Accumulator<C::kSlice> grad_key, grad_value;
  grad_key.clear();
  grad_value.clear();

  auto walk = block.walk(args.scoring, args.grid.splits);
  Visit<int> visit = walk.next();
  QueryTile upcoming;
  const auto fetch_upcoming = [&] {
    upcoming = block.query_tile(problem, visit.index);
    pipeline.template fetch_contract<kQueryKey>(keys(), queries(upcoming));
  };
  if (visit) {
    pipeline.template hold<kQueryKey>(keys());
    pipeline.template hold<kGradValue>(values());
    fetch_upcoming();
  }
  while (visit) {
    const QueryTile tile = upcoming;
    const int batch_head = block.place.batch * problem.heads + tile.head, first_query = tile.index * C::kColumns;
    ScoreTile<C> score_tile(args.scoring, block.strip(tile.head), tile.index, visit.partial);
    auto weights = pipeline.template contract<kQueryKey>(keys(), queries(tile), [&] {
      pipeline.template fetch_contract<kGradValue>(values(), grads(tile));
      stats.fetch(args.stats, block.place.batch, tile.head, block.sequence.query_start, first_query);
    });
    auto grad_scores = pipeline.template contract<kGradValue>(
        values(), grads(tile), [&] { pipeline.template fetch_accumulate<kQueryKey>(sliced(queries(tile))); });

    if (has_rows) {
      const auto derivative = score_tile.finish(weights, block.strip(tile.head));
      tile::ScoreBits<C::kColumns> kept;
      if (problem.dropout) {
        kept = tile::kept_transposed<C::kColumns>(problem.dropout, batch_head, first_query,
                                                  block.key(warp_row(fresh_thread_index())));
        kept.select(grad_scores, 0.f);
      }
      stats.differentiate(weights, grad_scores, late_scale<C>(problem), keep_scale);
      derivative.apply(grad_scores, problem.score);
      if (problem.dropout) kept.select(weights, 0.f);
    }

    const auto for_keys = as_weights<C::kType>(grad_scores), for_values = as_weights<C::kType>(weights);
    pipeline.template accumulate<kQueryKey>(grad_key, for_keys, sliced(queries(tile)), [&] {
      pipeline.template fetch_accumulate<kGradValue>(sliced(grads(tile)));
    });
    visit = walk.next();
    pipeline.template accumulate<kGradValue>(grad_value, for_values, sliced(grads(tile)), [&] {
      if (visit) fetch_upcoming();
    });
  }

  grad_key.scale(problem.score.scale);
  grad_value.scale(keep_scale);
  block.store(grad_key, args, args.grad_key, args.partial.key, problem.head_dim);
  block.store(grad_value, args, args.grad_value, args.partial.value, problem.value_dim);
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocks)
    key_gradient_kernel(const __grid_constant__ KeyGradientArgs args) {
  ptx::wait_for_previous_kernel();
  const Place place(args.grid, args.scoring.work, /*of_queries=*/false);
  if (!place.has_work()) return;
  const KeyBlock<C> located(args.scoring, place);
  sum_key_gradients(args, park<C>(located));
}

}  // namespace

void launch(int variant, const KeyGradientArgs& args, int64_t blocks, const cuda::Context& context) {
  with_config<Pass::key_gradient>(variant, args.scoring.problem.dtype, [&]<class C>() {
    cuda::launch_early<key_gradient_kernel<C>>({blocks, C::kThreads, C::kSharedBytes}, args, context);
  });
}

}  // namespace sdpa_memeff::portable
