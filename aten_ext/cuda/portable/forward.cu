// The forward kernel. A block owns a tile of queries and one slice of their output, and walks over the keys.
#include "cuda/passes/row_stats.cuh"
#include "cuda/portable/forward_epilogue.cuh"
#include "cuda/portable/pipeline.cuh"

namespace sdpa_memeff::portable {
namespace {

template <class C>
SDPA_DEVICE QueryBlock<C> forward_block(const ForwardArgs& args, const Place& place) {
  const Problem& problem = args.scoring.problem;
  const int blocks_per_group = args.grid.heads / problem.key_heads;
  const int in_group = place.head % blocks_per_group * args.gqa.heads;
  const PackGqa gqa{smaller(args.gqa.heads, problem.group() - in_group), args.gqa.shift};
  return {problem,    place.batch, place.head / blocks_per_group * problem.group() + in_group,
          place.tile, place.slice, gqa};
}

// Whether the backward pass is owed the low part of this row's logsumexp.
template <class C>
SDPA_DEVICE bool needs_lse_low(const ForwardArgs& args, const QueryBlock<C>& block, int row) {
  return block.has(row) && is_large(stat_of(args.stats.logsumexp, block, row), args.stats.large_logsumexp);
}

template <class C>
SDPA_DEVICE void store_lse_low(const ForwardArgs& args, const QueryBlock<C>& block, const RowTotal (&totals)[2],
                               int strip) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = block.own_row(half, strip);
    if (tile::lane_column() != 0 || block.first_channel() != 0 || !block.has(row)) continue;
    passes::refine_row(args.stats, args.scoring.problem, totals[half], block.batch, block.head(row),
                       block.sequence.query_start, block.query(row));
  }
}

template <class C>
class ForwardWarp {
  using Scores = Strips<C, C::kColumns>;
  using OwnScores = Strips<C, Pipeline<C>::kOwnColumns>;

 public:
  SDPA_DEVICE ForwardWarp(const ForwardArgs& args, const QueryBlock<C>& block)
      : args_(args),
        scoring_(args.scoring),
        problem_(args.scoring.problem),
        block_(block),
        pipeline_(true, args.scoring.arithmetic) {}

  SDPA_DEVICE void run(int split) {
    auto walk = block_.walk(scoring_, split, args_.grid.splits);
    Visit<int> visit = walk.template next<C::kHasPlainVisits>();
    if (visit) {
      pipeline_.template hold<kQueryKey>(queries());
      pipeline_.template fetch_contract<kQueryKey>(queries(), keys<false>(visit.index));
    }
    while (visit) {
      const Visit<int> after = walk.template next<C::kHasPlainVisits>();
      bool done = false;
      if constexpr (C::kHasPlainVisits) done = visit.plain_tiles > 0 && attend_run(visit, after);
      if (!done) attend<false>(visit, after.index);
      visit = after;
    }
    ptx::wait_for_copies();
    if (block_.warp_has_rows()) store(split);
  }

 private:
  SDPA_DEVICE auto queries() const { return block_.own_rows(problem_.query, problem_.head_dim); }

  template <bool kPlain>
  SDPA_DEVICE auto rows(const RowView& view, int tile, int channels) const {
    if constexpr (kPlain) {
      return block_.key_rows(view, tile, channels);
    } else if constexpr (C::has(plan::feature::paged)) {
      return block_.cached_rows(problem_, view, tile, channels);
    } else {
      return block_.cached_rows(problem_, view, tile, channels).dense();
    }
  }
  template <bool kPlain>
  SDPA_DEVICE auto keys(int tile) const {
    return rows<kPlain>(problem_.key, tile, problem_.head_dim);
  }
  template <bool kPlain>
  SDPA_DEVICE auto values(int tile) const {
    return rows<kPlain>(problem_.value, tile, problem_.value_dim).from(0, block_.slice_start());
  }

  // Each plain tile fetches the one after it, wanted or not. So if the walk jumps from the last, that one is left in
  // `visit`, and the result is false.
  SDPA_DEVICE bool attend_run(Visit<int>& visit, const Visit<int>& after) {
    const int stride = args_.grid.splits, end = visit.index + visit.plain_tiles * stride;
    const bool jumps = after && after.index != end;
    for (const int stop = end - jumps * stride; visit.index != stop; visit.index += stride) {
      attend<true>(visit, visit.index + stride);
    }
    return !jumps;
  }

  // To one tile of keys. The next, if there is one, is on its way by the end.
  template <bool kPlain>
  SDPA_DEVICE void attend(const Visit<int>& visit, int next) {
    pipeline_.set_work(kPlain || block_.warp_has_rows(), /*whole=*/kPlain);
    ScoreTile<C> score_tiles[C::kStrips];
    if constexpr (!kPlain) {
      for_each_strip<C>([&](int strip) { score_tiles[strip] = {scoring_, block_.strip(strip), visit.index, visit}; });
    }
    const OwnScores own = pipeline_.template contract<kQueryKey>(queries(), keys<kPlain>(visit.index), [&] {
      pipeline_.template fetch_accumulate<kGradValue>(values<kPlain>(visit.index));
    });
    if constexpr (C::kShares > 1) pass_on(own[0]);

    const auto weigh = [&] {
      Scores scores = with_other_shares(own);
      if constexpr (!kPlain) {
        for_each_strip<C>([&](int strip) { score_tiles[strip].finish(scores[strip], scoring_, block_.strip(strip)); });
      }
      take_softmax(scores);
      if constexpr (!kPlain && C::has(plan::feature::dropout)) {
        for_each_strip<C>([&](int strip) { block_.drop(scores[strip], problem_, visit.index, strip); });
      }
      return as_weights<C::kType>(scores);
    };
    pipeline_.template accumulate<kGradValue>(out_, weigh, values<kPlain>(visit.index), [&] {
      if (kPlain || next >= 0) pipeline_.template fetch_contract<kQueryKey>(queries(), keys<kPlain>(next));
    });
  }

  // The strips go through each part together, and cover each other's latencies.
  SDPA_DEVICE void take_softmax(Scores& scores) {
    const float scale = scoring_.late_scale;
    bool huge = false;
    for_each_strip<C>([&](int strip) {
      softmax_[strip].raise_max(scores[strip], scale);
      huge |= softmax_[strip].is_huge();
    });
    if (huge) for_each_strip<C>([&](int strip) { softmax_[strip].subtract_max(scores[strip]); });
    for_each_strip<C>([&](int strip) {
      softmax_[strip].rescale(out_[strip]);
      softmax_[strip].weigh(scores[strip], scale);
    });
  }

  // Element i of a strip of scores, for the warps that share it. The pipeline's barriers order the accesses.
  SDPA_DEVICE static float& shared_score(int i) {
    const uint32_t thread = fresh_thread_index();
    float* scores = reinterpret_cast<float*>(ptx::dynamic_shared_memory() + 2 * C::kBufferBytes);
    return scores[strip_row<C>(0, thread) * C::kColumns + thread % 32 + 32 * i];
  }

  SDPA_DEVICE static void pass_on(const typename OwnScores::value_type& own) {
    static_assert(C::kChunked && C::kStrips == 1, "only wide heads are shared");
    float* first = &shared_score(share_of_warp<C>(fresh_thread_index()) * own.kCount);
#pragma unroll
    for (int i = 0; i < own.kCount; ++i) first[32 * i] = own[i];
  }

  SDPA_DEVICE static Scores with_other_shares(const OwnScores& own) {
    if constexpr (C::kShares == 1) {
      return own;
    } else {
      Scores all;
      const float* first = &shared_score(0);
#pragma unroll
      for (int i = 0; i < all[0].kCount; ++i) all[0][i] = first[32 * i];
      return all;
    }
  }

  SDPA_DEVICE void store(int split) {
    for_each_strip<C>([&](int strip) {
      const float scale = scoring_.late_scale;
      const RowTotal totals[2] = {softmax_[strip].total(0, scale), softmax_[strip].total(1, scale)};
      if (args_.epilogue == plan::Epilogue::lse_low) {
        store_lse_low(args_, block_, totals, strip);
      } else if (args_.epilogue == plan::Epilogue::split_k) {
        store_partial(args_, split, block_, out_[strip], totals, strip);
      } else {
        store_output(args_, block_, out_[strip], totals, strip);
      }
    });
  }

  const ForwardArgs& args_;
  const Scoring& scoring_;
  const Problem& problem_;
  const QueryBlock<C>& block_;
  Pipeline<C> pipeline_;
  tile::OnlineSoftmax<C::kType> softmax_[C::kStrips];
  Strips<C, C::kSlice> out_{};
};

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocks) forward_kernel(const __grid_constant__ ForwardArgs args) {
  ptx::wait_for_previous_kernel();
  const bool refines_lse = args.epilogue == plan::Epilogue::lse_low;
  if (refines_lse && !passes::any_large(args.stats)) return;
  const Place place(args.grid, args.scoring.work, /*of_queries=*/true);
  if (!place.has_work()) return;
  const QueryBlock<C> located = forward_block<C>(args, place);
  const QueryBlock<C>& block = park<C>(located);
  if (args.logsumexp && place.tile == 0 && block.slice == 0) pad_logsumexp(args, block);
  if (!block.has(0)) return;
  if (refines_lse && !__syncthreads_or(needs_lse_low(args, block, threadIdx.x * C::kStrips / 2))) return;
  ForwardWarp<C>(args, block).run(place.split);
}

}  // namespace

void launch(int variant, const ForwardArgs& args, int64_t blocks, const cuda::Context& context) {
  with_config<Pass::forward>(variant, args.scoring.problem.dtype, [&]<class C>() {
    cuda::launch_early<forward_kernel<C>>({blocks, C::kThreads, C::kSharedBytes}, args, context);
  });
}

}  // namespace sdpa_memeff::portable
