#include "cpu/bias_gradient.h"

#include <numeric>

namespace sdpa_memeff::cpu {

Regions::Regions(const BackwardParams& params, Step step) {
  const auto axis = [](int size, int64_t stride, int step) { return Axis{size, stride ? step : size}; };
  samples_ = axis(params.problem.batch, params.grad_bias.batch_stride, 1);
  heads_ = axis(params.problem.heads, params.grad_bias.head_stride, step.heads);
  queries_ = axis(params.problem.queries, params.grad_bias.query_stride, step.queries);
  keys_ = axis(params.problem.keys, params.grad_bias.key_stride, step.keys);
}

int64_t Regions::count() const {
  return int64_t{samples_.pieces()} * heads_.pieces() * queries_.pieces() * keys_.pieces();
}

// Takes this axis's digit off a region's index.
Range Regions::Axis::take(int64_t& index) const {
  const int begin = static_cast<int>(index % pieces()) * step;
  index /= pieces();
  return {begin, begin + smaller(step, size - begin)};
}

Region Regions::operator[](int64_t index) const {
  const Range queries = queries_.take(index), keys = keys_.take(index), heads = heads_.take(index);
  return {.samples = samples_.take(index), .heads = heads, .queries = queries, .keys = keys};
}

void BiasSums::start(const Region& region) {
  const auto extent = [](Range range, int64_t stride) { return stride ? range.end - range.begin : 1; };
  region_ = region;
  heads_ = extent(region.heads, gradient_.head_stride);
  queries_ = extent(region.queries, gradient_.query_stride);
  keys_ = extent(region.keys, gradient_.key_stride);
  sums_.assign(int64_t{heads_} * queries_ * keys_, 0.0);
}

void BiasSums::add(const Matrix<float>& grad_scores, const Rows& queries, const Rows& keys) {
  const int head = gradient_.head_stride ? queries.head - region_.heads.begin : 0;
  for (int i = 0; i < queries.count; ++i) {
    const float* addend = grad_scores[i];
    double* sums = row(head, gradient_.query_stride ? queries.first + i - region_.queries.begin : 0);
    if (gradient_.key_stride) {
      sums += keys.first - region_.keys.begin;
      std::transform(sums, sums + keys.count, addend, sums, std::plus());
    } else {
      *sums = std::accumulate(addend, addend + keys.count, *sums);
    }
  }
}

void BiasSums::store() {
  std::vector<float> rounded(keys_);
  for (int head = 0; head < heads_; ++head) {
    const Rows owned{
        .batch = region_.samples.begin, .head = region_.heads.begin + head, .first = region_.queries.begin};
    for (int query = 0; query < queries_; ++query) {
      std::copy_n(row(head, query), keys_, rounded.begin());
      simd().narrow(gradient_.dtype, rounded.data(), score_address(gradient_, owned, query, region_.keys.begin),
                    gradient_.key_stride, keys_, 1.f);
    }
  }
}

namespace {

class BiasGradientWorker {
 public:
  BiasGradientWorker(const BackwardParams& params, const Matrix<RowSummary>& summaries, const Regions& regions)
      : problem_(params.problem), regions_(regions), tile_(params, summaries), sums_(params.grad_bias) {}

  void operator()(int64_t task) {
    const Region region = regions_[task];
    sums_.start(region);
    for (int batch = region.samples.begin; batch < region.samples.end; ++batch) {
      for (int head = region.heads.begin; head < region.heads.end; ++head) add_tiles(region, batch, head);
    }
    sums_.store();
  }

 private:
  void add_tiles(const Region& region, int batch, int head) {
    const int heads_in_group = problem_.group();
    const HeadGroup group(problem_, int64_t{batch} * problem_.key_heads + head / heads_in_group);
    for (int key = region.keys.begin; key < region.keys.end; key += kKeyTile) {
      const Rows keys = group.keys(key / kKeyTile);
      for (int query = region.queries.begin; query < region.queries.end; query += kQueryTile) {
        const Rows queries = group.queries(int64_t{query / kQueryTile} * heads_in_group + head % heads_in_group);
        if (tile_.compute(group.sequence(), queries, keys)) sums_.add(tile_.grad_scores(), queries, keys);
      }
    }
  }

  const Problem& problem_;
  const Regions& regions_;
  GradientTile tile_;
  BiasSums sums_;
};

}  // namespace

void write_bias_gradient(const BackwardParams& params, const Matrix<RowSummary>& summaries) {
  const Regions regions(params, {.heads = 1, .queries = kQueryTile, .keys = kKeyTile});
  for_each_task(regions.count(), [&] { return BiasGradientWorker(params, summaries, regions); });
}

}  // namespace sdpa_memeff::cpu
