// The kernel for dK and dV of heads too wide for backward.cu. A block owns a tile of keys and one slice of their
// gradients, and walks over the queries of every head that reads them.
#include "cuda/portable/key_block.cuh"
#include "cuda/portable/pipeline.cuh"

namespace sdpa_memeff::portable {
namespace {

template <class C>
SDPA_DEVICE void sum_key_gradients(const KeyGradientArgs& args, const KeyBlock<C>& block) {
  static_assert(C::kChunked && C::kStrips == 1);
  const Problem& problem = args.scoring.problem;
  const auto keys = [&] { return block.own_rows(problem.key, problem.head_dim); };
  const auto values = [&] { return block.own_rows(problem.value, problem.value_dim); };
  const auto queries = [&](QueryTile tile) { return block.query_rows(problem.query, tile, problem.head_dim); };
  const auto grads = [&](QueryTile tile) { return block.query_rows(args.grad_out, tile, problem.value_dim); };
  const auto sliced = [&](const Rows<C::kType>& rows) { return rows.from(0, block.first_channel()); };
  const bool has_rows = block.warp_has_rows();
  ColumnStats<C>& stats = ColumnStats<C>::get();

  Pipeline<C> pipeline(has_rows, args.scoring.arithmetic);
  Strips<C, C::kSlice> grad_key{}, grad_value{};

  auto walk = block.walk(args.scoring, args.grid.splits);
  Visit<int> visit = walk.next();
  QueryTile upcoming;
  const auto fetch_upcoming = [&] {
    upcoming = block.query_tile(visit.index);
    pipeline.template fetch_contract<kQueryKey>(keys(), queries(upcoming));
  };
  if (visit) fetch_upcoming();
  while (visit) {
    const QueryTile tile = upcoming;
    ScoreTile<C> score_tile(args.scoring, block.strip(tile.head), tile.index, visit);
    auto weights = pipeline.template contract<kQueryKey>(keys(), queries(tile), [&] {
      pipeline.template fetch_contract<kGradValue>(values(), grads(tile));
      stats.fetch(args.stats, block, tile);
    });
    auto grad_scores = pipeline.template contract<kGradValue>(
        values(), grads(tile), [&] { pipeline.template fetch_accumulate<kQueryKey>(sliced(queries(tile))); });

    if (has_rows) {
      const auto derivative = score_tile.finish(weights[0], args.scoring, block.strip(tile.head));
      tile::ScoreBits<C::kColumns> kept;
      if (problem.dropout) {
        kept = block.find_kept(problem, tile, 0);
        kept.select(grad_scores[0], 0.f);
      }
      stats.normalize(weights, args.scoring.late_scale);
      stats.differentiate(weights, grad_scores, problem.dropout.checked_keep_scale());
      derivative.apply(grad_scores[0], problem.score);
      if (problem.dropout) kept.select(weights[0], 0.f);
    }

    const auto for_keys = as_weights<C::kType>(grad_scores), for_values = as_weights<C::kType>(weights);
    pipeline.template accumulate<kQueryKey>(
        grad_key, [&] { return for_keys; }, sliced(queries(tile)),
        [&] { pipeline.template fetch_accumulate<kGradValue>(sliced(grads(tile))); });
    visit = walk.next();
    pipeline.template accumulate<kGradValue>(
        grad_value, [&] { return for_values; }, sliced(grads(tile)),
        [&] {
          if (visit) fetch_upcoming();
        });
  }

  block.store(grad_key, grad_value, args);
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
