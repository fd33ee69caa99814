// Adds up the partial sums of a bias's gradient.
#include "cuda/launch.cuh"
#include "cuda/portable/walk.cuh"
#include "cuda/ptx/global.cuh"
#include "cuda/tile/element.cuh"

namespace sdpa_memeff::portable {
namespace {

constexpr int kThreads = 128;

struct BiasSumArgs {
  const float* partial;
  int parts;
  Extents elements;
  ScoreView gradient;
};

template <DType kType>
__global__ void __launch_bounds__(kThreads) bias_sum_kernel(const __grid_constant__ BiasSumArgs args) {
  ptx::wait_for_previous_kernel();
  const int64_t count = args.elements.count();
  int64_t element = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (element >= count) return;
  float sum = 0.f;
  for (int part = 0; part < args.parts; ++part) sum += args.partial[part * count + element];

  const int key = take_digit(element, args.elements.keys);
  const int query = take_digit(element, args.elements.queries);
  const int head = take_digit(element, args.elements.heads);
  const int64_t offset = args.gradient.offset(element, head, query, key);
  tile::store_element<kType>(static_cast<tile::Element<kType>*>(args.gradient.data) + offset, sum);
}

}  // namespace

void sum_bias_gradient(const float* partial, int parts, const Extents& elements, const ScoreView& gradient,
                       const cuda::Context& context) {
  tile::with_dtype(gradient.dtype, [&]<DType kType>() {
    cuda::launch_early<bias_sum_kernel<kType>>({ceil_div<int64_t>(elements.count(), kThreads), kThreads},
                                               BiasSumArgs{partial, parts, elements, gradient}, context);
  });
}

}  // namespace sdpa_memeff::portable
