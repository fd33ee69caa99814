// The whole backward pass in one launch, for sequences so short that a head fits in shared memory.
//
// First each warp owns 16 queries. It finds their weights and the gradients of their scores, sums dQ, and leaves both
// in shared memory. Then each warp owns 16 keys, and sums dV and dK from what the others left. Heads that share K and V
// each leave their part of those, for a second launch to add up.
#include "cuda/portable/direct_scores.cuh"
#include "cuda/portable/gradient.cuh"
#include "cuda/portable/square.cuh"
#include "cuda/portable/strip_config.cuh"

namespace sdpa_memeff::portable {
namespace {

// One warp's part in one head of one sample.
template <class C>
class ShortWarp {
  using Element = tile::Element<C::kType>;
  using Scores = tile::Accumulator<kStrip>;
  using Direct = DirectScores<C::kType, kStrip>;
  using Sums = tile::Accumulator<C::kWidth>;

 public:
  SDPA_DEVICE ShortWarp(const ShortBackwardArgs& args, const Problem& problem, int batch, int head)
      : args_(args), params_(args.params), problem_(problem), block_(problem_, batch, head, warp()) {
    if (!is_grouped()) block_.key_head = head;  // Which spares two divisions.
  }

  SDPA_DEVICE void run() const {
    fetch();
    QueryStats stats[2];
    if (has_queries()) load_stats(stats);
    ptx::wait_for_copies();
    __syncthreads();
    if (has_queries()) {
      Direct direct(problem_, block_.strip());
      if (problem_.bias) refine_lse(stats, direct);
      if (problem_.sinks && params_.grad_sinks) store_grad_sinks(stats);
      sum_over_keys(stats, direct);
    }
    __syncthreads();
    if (!has_keys()) return;
    if (params_.grad_value) sum_over_queries(kWeights, params_.grad_value, problem_.value_dim, keep_scale());
    if (params_.grad_key) sum_over_queries(kGradScores, params_.grad_key, problem_.head_dim, problem_.score.scale);
  }

  // Before a block's first sample and after its last. Each thread has its own sums.
  SDPA_DEVICE void clear_bias_sums() const {
    for (int step = 0; step < args_.plan.key_strips && warp() < args_.plan.query_strips; ++step) {
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) bias_sum(step, i) = 0.f;
    }
  }

  SDPA_DEVICE void store_bias_sums(int part) const {
    for (int step = 0; step < args_.plan.key_strips && warp() < args_.plan.query_strips; ++step) {
      Scores sums;
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) sums[i] = bias_sum(step, i);
      store_grad_bias(sums, grad_bias_rows(part, problem_.queries), step, problem_.keys);
    }
  }

 private:
  // dV is the weights times dO, and dK the gradients of the scores times Q.
  enum Product { kWeights, kGradScores };

  // Where this thread's rows of the bias's gradient start; negative for one that does not exist.
  struct BiasRows {
    int64_t upper, lower;
  };

  SDPA_DEVICE static int warp() { return threadIdx.x / 32; }
  SDPA_DEVICE bool is_grouped() const { return C::kType == DType::f32 && args_.partial.splits > 1; }
  SDPA_DEVICE bool has_queries() const { return in_whole_warp(block_.has(0)); }
  SDPA_DEVICE bool has_keys() const { return in_whole_warp(warp() * kStrip < block_.sequence.keys); }
  SDPA_DEVICE int key_steps() const { return ceil_div(block_.sequence.keys, kStrip); }
  SDPA_DEVICE float keep_scale() const { return problem_.dropout.checked_keep_scale(); }

  SDPA_DEVICE typename C::Tile right_operand(Product product, int strip) const { return C::tile(2 * strip + product); }
  SDPA_DEVICE typename C::Tile grads() const { return right_operand(kWeights, warp()); }
  SDPA_DEVICE typename C::Tile queries() const { return right_operand(kGradScores, warp()); }
  SDPA_DEVICE typename C::Tile keys(int step) const { return C::tile(2 * (args_.plan.query_strips + step)); }
  SDPA_DEVICE typename C::Tile values(int step) const { return C::tile(2 * (args_.plan.query_strips + step) + 1); }

  SDPA_DEVICE Square<C::kType> square(Product product, int strip, int step) const {
    unsigned char* first = C::buffer(2 * (args_.plan.query_strips + args_.plan.key_strips));
    const int index = 2 * (strip * args_.plan.key_strips + step) + product;
    return {reinterpret_cast<uint32_t*>(first + index * Square<C::kType>::kBytes)};
  }

  SDPA_DEVICE float& bias_sum(int step, int i) const {
    auto* first = reinterpret_cast<float*>(square(kWeights, args_.plan.query_strips, 0).words);
    return first[((warp() * args_.plan.key_strips + step) * Scores::kCount + i) * 32 + tile::lane_index()];
  }

  template <class Function>
  SDPA_DEVICE void multiply(Function function) const {
    with_precision<C::kType>(args_.plan.arithmetic, function);
  }

  SDPA_DEVICE void fetch() const {
    if (has_queries()) {
      queries().template copy_from<32>(block_.own_rows(problem_.query, problem_.head_dim));
      grads().template copy_from<32>(block_.own_rows(params_.grad_out, problem_.value_dim));
    }
    if (has_keys()) {
      keys(warp()).template copy_from<32>(block_.key_rows(problem_.key, warp(), problem_.head_dim));
      values(warp()).template copy_from<32>(block_.key_rows(problem_.value, warp(), problem_.value_dim));
    }
    if (has_queries()) {
      prefetch_rows(problem_.mask);
      prefetch_rows(problem_.bias);
    }
  }

  SDPA_DEVICE void prefetch_rows(const ScoreView& view) const {
    const int row = tile::lane_index() / 2, size = size_of(view.dtype);
    if (!view || view.key_stride != 1 || !block_.has(row)) return;
    const char* first =
        static_cast<const char*>(view.data) + size * view.offset(block_.batch, block_.first_head, block_.query(row), 0);
    const int bytes = view.dtype == DType::bits ? 1 : size * block_.sequence.keys;
#pragma unroll 1
    for (int byte = threadIdx.x % 2 * 32; byte < bytes; byte += 64) ptx::prefetch(first + byte);
  }

  // A row that does not exist gets weights of 0.
  SDPA_DEVICE void load_stats(QueryStats (&stats)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile::lane_row() + 8 * half, query = block_.query(row);
      const auto row_of = [&](const RowView& view) {
        return view.row<Element>(block_.batch, block_.first_head, block_.sequence.query_start + query);
      };
      const auto own = [&](const StatView& view) -> float& {
        return view.row(block_.batch, block_.first_head, block_.sequence.query_start)[query];
      };
      float logsumexp = INFINITY, dot = 0.f, grad_logsumexp = 0.f;
      if (block_.has(row)) {
        logsumexp = own(params_.logsumexp);
        if (params_.grad_logsumexp && logsumexp != -INFINITY) grad_logsumexp = own(params_.grad_logsumexp);
        dot = passes::quad_share_of_dot<C::kType, C::kWidth>(row_of(params_.out), row_of(params_.grad_out),
                                                             problem_.value_dim);
      }
      stats[half] = {.logsumexp = subtrahend(logsumexp), .lse_low = 0.f, .delta = tile::quad_sum(dot) - grad_logsumexp};
    }
  }

  SDPA_DEVICE void store_grad_sinks(const QueryStats (&stats)[2]) const {
    const float sink = problem_.sinks.at(block_.batch, block_.first_head);
    float* rows = params_.grad_sinks.row(block_.batch, block_.first_head, block_.sequence.query_start);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = tile::lane_row() + 8 * half;
      if (!block_.has(row) || tile::lane_column() > 0) continue;
      rows[block_.query(row)] = grad_sink(sink, stats[half].logsumexp, stats[half].delta, stats[half].lse_low);
    }
  }

  SDPA_DEVICE Scores products_of(int step, Direct& direct) const {
    direct.load(step * kStrip);
    Scores scores;
    scores.clear();
    multiply([&]<Precision kPrecision>() {
      multiply_over_channels<kPrecision, false>(&scores, queries(), 0, keys(step), problem_.head_dim);
    });
    return scores;
  }

  // See kLargeLogsumexp.
  SDPA_DEVICE void refine_lse(QueryStats (&stats)[2], Direct& direct) const {
    if (!__any_sync(tile::kAllLanes, is_large(stats[0].logsumexp) || is_large(stats[1].logsumexp))) return;
    tile::OnlineSoftmax<C::kType> softmax;
#pragma unroll 1
    for (int step = 0; step < key_steps(); ++step) {
      Scores scores = products_of(step, direct);
      direct.finish(scores, step * kStrip, [&] { return block_.strip(); });
      softmax.step(scores, 1.f);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowTotal total = softmax.total(half, 1.f);
      if (is_large(stats[half].logsumexp))
        stats[half].lse_low = low_part(stats[half].logsumexp, total, problem_, block_.batch, block_.first_head);
    }
  }

  SDPA_DEVICE void sum_over_keys(const QueryStats (&stats)[2], Direct& direct) const {
    const float keep = keep_scale();
    const BiasRows bias_rows = grad_bias_rows(block_.batch, block_.sequence.queries);
    Sums grad_query;
    grad_query.clear();
#pragma unroll 1
    for (int step = 0; step < key_steps(); ++step) {
      Scores weights = products_of(step, direct), grad_scores;
      const auto derivative = direct.finish(weights, step * kStrip, [&] { return block_.strip(); });
      grad_scores.clear();
      multiply([&]<Precision kPrecision>() {
        multiply_over_channels<kPrecision, false>(&grad_scores, grads(), 0, values(step), problem_.value_dim);
      });
      Scores kept;
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) {
        kept[i] = weights[i] = stats[tile::half_of(i)].probability(weights[i], 1.f);
      }
      if (problem_.dropout) {
        tile::for_each_dropped<kStrip>(problem_.dropout, block_.batch * problem_.heads + block_.first_head,
                                       block_.first_query, step * kStrip,
                                       [&](int i) { kept[i] = grad_scores[i] = 0.f; });
      }
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) {
        grad_scores[i] = stats[tile::half_of(i)].grad_score(weights[i], grad_scores[i], keep);
      }

      if (params_.grad_bias) add_to_grad_bias(grad_scores, bias_rows, step);
      derivative.apply(grad_scores, problem_.score);
      const auto operand = as_weights<C::kType>(grad_scores);
      square(kWeights, warp(), step).store(as_weights<C::kType>(kept));
      square(kGradScores, warp(), step).store(operand);
      multiply([&]<Precision kPrecision>() {
        multiply_over_rows<kPrecision>(&grad_query, &operand, 0, keys(step), problem_.head_dim);
      });
    }
    grad_query.scale(problem_.score.scale);
    if (params_.grad_query) block_.store(grad_query, params_.grad_query, problem_.head_dim);
  }

  SDPA_DEVICE void sum_over_queries(Product product, const RowView& to, int channels, float factor) const {
    Sums sums;
    sums.clear();
#pragma unroll 1
    for (int strip = 0; strip * kStrip < block_.sequence.queries; ++strip) {
      const auto left = square(product, strip, warp()).load_transposed();
      multiply([&]<Precision kPrecision>() {
        multiply_over_rows<kPrecision>(&sums, &left, 0, right_operand(product, strip), channels);
      });
    }
    sums.scale(factor);
    const auto address = [&](int key) -> Element* {
      if (key >= block_.sequence.keys) return nullptr;
      if constexpr (C::kType == DType::f32) {
        const passes::PartialGrads& partial = args_.partial;
        if (float* parts = product == kWeights ? partial.value : partial.key) {
          const int in_group = block_.first_head - block_.key_head * partial.splits;
          return parts + partial.part(problem_, block_.batch, block_.key_head, key, in_group) * channels;
        }
      }
      return to.row<Element>(block_.batch, block_.first_head, block_.sequence.key_start + key);
    };
    tile::store_rows<C::kType>(sums, {address(row_in_block(0)), address(row_in_block(1))}, channels);
  }

  SDPA_DEVICE void add_to_grad_bias(const Scores& grad_scores, const BiasRows& rows, int step) const {
    if (!args_.plan.sums_grad_bias) return store_grad_bias(grad_scores, rows, step, block_.sequence.keys);
#pragma unroll
    for (int i = 0; i < Scores::kCount; ++i) bias_sum(step, i) += grad_scores[i];
  }

  SDPA_DEVICE BiasRows grad_bias_rows(int batch, int queries) const {
    const auto offset = [&](int query) {
      return args_.sums && query < queries ? args_.sums.offset(batch, block_.first_head, query, 0) : -1;
    };
    return {offset(row_in_block(0)), offset(row_in_block(1))};
  }

  SDPA_DEVICE void store_grad_bias(const Scores& sums, const BiasRows& rows, int step, int keys) const {
    const auto offset = [&](int64_t row) { return row < 0 ? row : row + step * kStrip * args_.sums.key_stride; };
    tile::store_scores<C::kType>(sums, args_.sums, {offset(rows.upper), offset(rows.lower)}, keys - step * kStrip,
                                 args_.aligned_sums);
  }

  const ShortBackwardArgs& args_;
  const BackwardParams& params_;
  const Problem& problem_;
  QueryBlock<C> block_;
};

template <class C>
__global__ void __launch_bounds__(C::kMostThreads, C::kBlocks)
    short_backward_kernel(const __grid_constant__ ShortBackwardArgs args) {
  passes::begin_pass();
  const Problem problem = plan::narrowed<C::kFeatures, C::kType>(args.params.problem);
  passes::Digits digits{blockIdx.x};
  const int head = digits.take(problem.heads), part = static_cast<int>(digits.rest);
#pragma unroll 1
  for (int batch = part;; batch += args.plan.parts) {
    const ShortWarp<C> warp(args, problem, batch, head);
    if (args.plan.sums_grad_bias && batch == part) warp.clear_bias_sums();
    warp.run();
    if (batch >= problem.batch - args.plan.parts) {
      if (args.plan.sums_grad_bias) warp.store_bias_sums(part);
      return;
    }
    __syncthreads();
  }
}

}  // namespace

void launch(const ShortBackwardArgs& args, const cuda::Context& context) {
  const plan::ShortBackward& plan = args.plan;
  const Problem& problem = args.params.problem;
  with_strip_config<plan::kShortBackwardVariants>(plan.index, plan.common, problem.dtype, [&]<class C>() {
    cuda::launch_early<short_backward_kernel<C>>(
        {int64_t{plan.parts} * problem.heads, 32 * plan.warps(), plan.shared_bytes}, args, context);
  });
}

}  // namespace sdpa_memeff::portable
