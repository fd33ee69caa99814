// The kernel for dQ. A block owns a tile of queries and one slice of their gradient, and walks over the keys.
#include "cuda/portable/gradient.cuh"
#include "cuda/portable/pipeline.cuh"

namespace sdpa_memeff::portable {
namespace {

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocks)
    query_gradient_kernel(const __grid_constant__ QueryGradientArgs args) {
  static_assert(C::kStrips == 1);
  ptx::wait_for_previous_kernel();
  const Problem& problem = args.scoring.problem;
  const Place place(args.grid, args.scoring.work, /*of_queries=*/true);
  if (!place.has_work()) return;
  const QueryBlock<C> located(problem, place.batch, place.head, place.tile, place.slice);
  const QueryBlock<C>& block = park<C>(located);
  if (!block.has(0)) return;

  const auto queries = [&] { return block.own_rows(problem.query, problem.head_dim); };
  const auto grads = [&] { return block.own_rows(args.grad_out, problem.value_dim); };
  const auto keys = [&](int tile) { return block.key_rows(problem.key, tile, problem.head_dim); };
  const auto values = [&](int tile) { return block.key_rows(problem.value, tile, problem.value_dim); };
  const auto sliced_keys = [&](int tile) { return keys(tile).from(0, block.first_channel()); };
  const StripStats stats(args.stats, block);
  const float keep_scale = problem.dropout.checked_keep_scale();
  const bool has_rows = block.warp_has_rows();

  Pipeline<C> pipeline(has_rows, args.scoring.arithmetic);
  Strips<C, C::kSlice> grad_query{};

  auto walk = block.walk(args.scoring);
  Visit<int> visit = walk.next();
  if (visit) {
    pipeline.template hold<kQueryKey>(queries());
    pipeline.template hold<kGradValue>(grads());
    pipeline.template fetch_contract<kGradValue>(grads(), values(visit.index));
  }
  while (visit) {
    const int key_tile = visit.index;
    ScoreTile<C> score_tile(args.scoring, block.strip(), key_tile, visit);
    auto grad_weights = pipeline.template contract<kGradValue>(
        grads(), values(key_tile), [&] { pipeline.template fetch_contract<kQueryKey>(queries(), keys(key_tile)); });
    auto scores = pipeline.template contract<kQueryKey>(
        queries(), keys(key_tile), [&] { pipeline.template fetch_accumulate<kQueryKey>(sliced_keys(key_tile)); });

    if (has_rows) {
      const auto derivative = score_tile.finish(scores[0], args.scoring, block.strip());
      block.drop(grad_weights[0], problem, key_tile);
      stats.differentiate(scores[0], grad_weights[0], args.scoring.late_scale, keep_scale);
      derivative.apply(scores[0], problem.score);
    }

    visit = walk.next();
    pipeline.template accumulate<kQueryKey>(
        grad_query, [&] { return as_weights<C::kType>(scores); }, sliced_keys(key_tile),
        [&] {
          if (visit) pipeline.template fetch_contract<kGradValue>(grads(), values(visit.index));
        });
  }

  grad_query[0].scale(problem.score.scale);
  block.store(grad_query[0], args.grad_query, problem.head_dim);
}

}  // namespace

void launch(int variant, const QueryGradientArgs& args, int64_t blocks, const cuda::Context& context) {
  with_config<Pass::query_gradient>(variant, args.scoring.problem.dtype, [&]<class C>() {
    cuda::launch_early<query_gradient_kernel<C>>({blocks, C::kThreads, C::kSharedBytes}, args, context);
  });
}

}  // namespace sdpa_memeff::portable
