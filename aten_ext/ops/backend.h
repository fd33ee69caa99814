// The little that differs between the CPU and CUDA above the kernels.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/params.h"
#include "ops/call.h"
#include "plan/route.h"

namespace sdpa_memeff::ops {

inline constexpr bool kWithCuda = SDPA_MEMEFF_WITH_CUDA;

// Two 0-dim int64 tensors. They are on the CPU except during graph capture, and the offset carries kOffsetMark.
struct RandomState {
  at::Tensor seed;
  at::Tensor offset;
};
RandomState host_random_state(uint64_t seed, uint64_t offset);

// One for each device. Calls may come from any thread, whichever device is current.
class Backend {
 public:
  virtual ~Backend() = default;

  // 90 for sm90, and 0 for the CPU.
  virtual int compute_capability() const = 0;

  // Uninitialised, and without a trip through the dispatcher.
  virtual at::Tensor empty(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) const = 0;
  // Advances torch's generator, but only for a call with dropout.
  virtual RandomState draw(bool has_dropout) const = 0;
  // Tells the generator's present state from any other. There is none during graph capture.
  virtual std::optional<uint64_t> generator_fingerprint() const = 0;

  virtual void forward(const ForwardParams& params) const = 0;
  virtual void backward(const BackwardParams& params, bool deterministic) const = 0;
  virtual void fill_uniforms(float* uniforms, int64_t batch_heads, Range queries, int keys, const Dropout&) const = 0;
  // Both are 4-D and of one shape, and `to` has dense keys.
  virtual void copy_scores(const at::Tensor& from, const at::Tensor& to) const = 0;
  virtual void pack_mask(const ScoreView& from, uint32_t* to, int batch, int heads, int queries, int keys) const = 0;
  // See plan::describe.
  virtual std::string describe(const Problem& problem, bool trains, bool needs_grad_bias, bool deterministic) const = 0;

  // Whether PyTorch's flash, cuDNN or own efficient backend, which is switched on, accepts the call.
  virtual bool stock_accepts(plan::StockBackend backend, const UserCall& call) const = 0;
};

const Backend& cpu_backend();
const Backend* cuda_backend(c10::DeviceIndex index);  // Only defined in a CUDA build.

// Null when this build has no kernels for the device.
inline const Backend* find_backend(c10::Device device) {
  if (device.is_cpu()) return &cpu_backend();
  if constexpr (kWithCuda) {
    if (device.is_cuda()) return cuda_backend(device.index());
  }
  return nullptr;
}

inline constexpr const char* kHowToGetCuda =
    "To get them, reinstall sdpa_memeff beside a CUDA build of torch, with nvcc on PATH and this GPU present or named "
    "in TORCH_CUDA_ARCH_LIST.";

inline const Backend& backend_for(c10::Device device) {
  const Backend* backend = find_backend(device);
  TORCH_CHECK(backend, "sdpa_memeff: this build has no kernels for ", device, ". ",
              device.is_cuda() ? kHowToGetCuda : "");
  return *backend;
}

inline bool is_supported_dtype(at::ScalarType dtype) {
  return dtype == at::kBFloat16 || dtype == at::kHalf || dtype == at::kFloat;
}

inline bool has_kernels_for(const at::Tensor& query) {
  return is_supported_dtype(query.scalar_type()) && find_backend(query.device());
}

}  // namespace sdpa_memeff::ops
