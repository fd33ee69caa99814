// The little that differs between the CPU and CUDA above the kernels.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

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
// The host cannot read that mark during capture, so there each has a storage of this size, twice that of PyTorch's.
inline constexpr size_t kCapturedStateBytes = 16;
RandomState host_random_state(uint64_t seed, uint64_t offset);

// What can be asked about a device without touching it, as for a fake tensor.
class DeviceFacts {
 public:
  virtual ~DeviceFacts() = default;

  // 90 for sm90, and 0 for the CPU.
  virtual int compute_capability() const = 0;
  // Whether PyTorch's flash, cuDNN or own efficient backend, which is switched on, accepts the call.
  virtual bool stock_accepts(plan::StockBackend backend, const UserCall& call) const = 0;
};

// One for each device, which any thread may use while that device is current. OnDevice sees to that.
class Backend : public DeviceFacts {
 public:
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
};

const Backend& cpu_backend();
const Backend* cuda_backend(c10::DeviceIndex index);  // Only defined in a CUDA build.

// Null when this build has no kernels for the device.
inline const DeviceFacts* find_device(c10::Device device) {
  if (device.is_cpu()) return &cpu_backend();
  if constexpr (kWithCuda) {
    if (device.is_cuda()) return cuda_backend(device.index());
  }
  return nullptr;
}

inline constexpr const char* kHowToGetCuda =
    "To get them, reinstall sdpa_memeff beside a CUDA build of torch, with nvcc on PATH and this GPU present or named "
    "in TORCH_CUDA_ARCH_LIST.";

inline const DeviceFacts& facts_about(c10::Device device) {
  const DeviceFacts* facts = find_device(device);
  TORCH_CHECK(facts, "sdpa_memeff: this build has no kernels for ", device, ". ",
              device.is_cuda() ? kHowToGetCuda : "");
  return *facts;
}

// A device's backend, with that device made current. An op makes just one, since the guard shows in a short call's
// time.
class OnDevice {
 public:
  explicit OnDevice(c10::Device device) : backend_(static_cast<const Backend&>(facts_about(device))), guard_(device) {}

  const Backend& operator*() const { return backend_; }
  const Backend* operator->() const { return &backend_; }

 private:
  const Backend& backend_;
  c10::DeviceGuard guard_;
};

inline bool is_supported_dtype(at::ScalarType dtype) {
  return dtype == at::kBFloat16 || dtype == at::kHalf || dtype == at::kFloat;
}

inline bool has_kernels_for(const at::Tensor& query) {
  return is_supported_dtype(query.scalar_type()) && find_device(query.device());
}

}  // namespace sdpa_memeff::ops
