// The numbers that decide dropout. A score is kept where its number exceeds the probability.
#include <ATen/ops/_fill_mem_eff_dropout_mask_cuda_dispatch.h>
#include <ATen/ops/empty.h>

#include "ops/launch.h"
#include "ops/switch.h"

namespace sdpa_memeff::ops {
namespace {

// The first row of `uniforms` stands for `first_query`.
void fill_uniforms(const at::Tensor& uniforms, const RandomState& random, int64_t first_query) {
  TORCH_CHECK(uniforms.dim() == 4 && uniforms.scalar_type() == at::kFloat && uniforms.is_contiguous(),
              "sdpa_memeff: expected a contiguous float32 tensor of shape [batch, heads, queries, keys] to fill");
  check_storage("the tensor to fill", uniforms);
  const int64_t last_query = first_query + uniforms.size(2);
  TORCH_CHECK(first_query >= 0 && last_query <= kMaxLength && uniforms.size(3) <= kMaxLength,
              "sdpa_memeff: sequence lengths are limited to ", kMaxLength);
  if (uniforms.numel() == 0) return;
  // The draws do not depend on the probability.
  const OnDevice backend(uniforms.device());
  backend->fill_uniforms(uniforms.mutable_data_ptr<float>(), uniforms.size(0) * uniforms.size(1),
                         {static_cast<int>(first_query), static_cast<int>(last_query)},
                         static_cast<int>(uniforms.size(3)), dropout_of(0.5, random, uniforms.device()));
}

at::Tensor& fill_dropout_mask(at::Tensor& self, [[maybe_unused]] double dropout_p, int64_t seed, int64_t offset) {
  if constexpr (kWithCuda) {
    if (self.is_cuda() && !(is_enabled() && has_kernels_for(self)) && !(offset & kOffsetMark)) {
      return at::cuda::_fill_mem_eff_dropout_mask_(self, dropout_p, seed, offset);
    }
  }
  fill_uniforms(self, host_random_state(seed, offset), /*first_query=*/0);
  return self;
}

// Those of some rows of the scores, for second derivatives. `like` only names the device.
at::Tensor dropout_uniforms(const at::Tensor& like, const at::Tensor& seed, const at::Tensor& offset,
                            at::IntArrayRef shape, int64_t first_query) {
  check_storage("the offset", offset);
  TORCH_CHECK(!offset.is_cpu() || offset.item<int64_t>() & kOffsetMark,
              "sdpa_memeff: cannot differentiate the dropout of a forward pass that ran on PyTorch's own kernel");
  const at::Tensor uniforms = at::empty(shape, like.options().dtype(at::kFloat));
  fill_uniforms(uniforms, {seed, offset}, first_query);
  return uniforms;
}

}  // namespace

void override_dropout_mask(torch::Library& library) {
  library.impl("_fill_mem_eff_dropout_mask_", TORCH_FN(fill_dropout_mask));
}

TORCH_LIBRARY_FRAGMENT(sdpa_memeff, library) {
  library.def(
      "dropout_uniforms(Tensor like, Tensor seed, Tensor offset, SymInt[] shape, SymInt first_query) -> Tensor");
  for (const c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl("dropout_uniforms", torch::dispatch(key, TORCH_FN(dropout_uniforms)));
  }
}

}  // namespace sdpa_memeff::ops
