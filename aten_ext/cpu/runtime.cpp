#include "cpu/runtime.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/native/CPUBlas.h>
#include <c10/core/CPUAllocator.h>

#include "cpu/simd.h"

namespace sdpa_memeff::cpu {

namespace DEFAULT {
extern const Simd kSimd;
}
namespace AVX2 {
extern const Simd kSimd;
}
namespace AVX512 {
extern const Simd kSimd;
}

const Simd& simd() {
  static const Simd& best = []() -> const Simd& {
#ifdef __x86_64__
    const std::string capability = at::get_cpu_capability();
    if (capability == "AVX512") return AVX512::kSimd;
    if (capability == "AVX2") return AVX2::kSimd;
#endif
    return DEFAULT::kSimd;
  }();
  return best;
}

int thread_count() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

void run_on_threads(int threads, const std::function<void()>& work) {
  at::parallel_for(0, threads, 1, [&](int64_t, int64_t) { work(); });
}

std::shared_ptr<void> allocate(int64_t bytes) {
  const auto owner = std::make_shared<c10::DataPtr>(c10::GetCPUAllocator()->allocate(bytes));
  return {owner, owner->get()};
}

void multiply(const Matrix<float>& left, const Matrix<float>& right, const Matrix<float>& result,
              const Product& product) {
  // ATen adds a product's terms one by one, so its error grows with the depth. Partial sums keep it level.
  constexpr int kDepthStep = 128;
  for (int done = 0; done < product.depth; done += kDepthStep) {
    const int depth = smaller(product.depth - done, kDepthStep);
    const bool accumulate = product.accumulate || done > 0;
    float* sums = result[product.first_row];
    if (product.batch_invariant) {
      simd().multiply_in_order(
          {left[0] + done, left.pitch(), right[done], right.pitch(), sums, result.pitch(), depth, accumulate},
          product.rows, product.columns);
    } else {
      at::native::cpublas::brgemm(product.rows, product.columns, depth, left.pitch(), right.pitch(), result.pitch(),
                                  accumulate, left[0] + done, right[done], sums, /*is_vnni=*/false);
    }
  }
}

}  // namespace sdpa_memeff::cpu
