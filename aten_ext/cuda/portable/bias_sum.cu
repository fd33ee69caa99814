// Adds up the partial sums of a bias's gradient.
#include "cuda/passes/pass.cuh"
#include "cuda/portable/args.h"

namespace sdpa_memeff::portable {
namespace {

struct BiasSumArgs {
  const float* partial;
  int parts;
  Extents elements;
  ScoreView gradient;
};

template <DType kType>
__global__ void __launch_bounds__(passes::kThreads) bias_sum_kernel(const __grid_constant__ BiasSumArgs args) {
  passes::begin_pass();
  const int64_t count = args.elements.count();
  const int64_t element = passes::thread_in_grid();
  if (element >= count) return;
  float sum = 0.f;
#pragma unroll 32  // Parts may be hundreds, and threads too few to hide a load.
  for (int part = 0; part < args.parts; ++part) sum += args.partial[part * count + element];

  passes::Digits digits = passes::digits_of(element);
  const int key = digits.take(args.elements.keys);
  const int query = digits.take(args.elements.queries);
  const int head = digits.take(args.elements.heads);
  const int64_t offset = args.gradient.offset(digits.rest, head, query, key);
  tile::store_element<kType>(static_cast<tile::Element<kType>*>(args.gradient.data) + offset, sum);
}

}  // namespace

void sum_bias_gradient(const float* partial, int parts, const Extents& elements, const ScoreView& gradient,
                       const cuda::Context& context) {
  with_dtype(gradient.dtype, [&]<DType kType>() {
    cuda::launch_early<bias_sum_kernel<kType>>(passes::for_threads(elements.count()),
                                               BiasSumArgs{partial, parts, elements, gradient}, context);
  });
}

}  // namespace sdpa_memeff::portable
