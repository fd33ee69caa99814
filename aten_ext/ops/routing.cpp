#include "ops/routing.h"

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

#include <algorithm>
#include <atomic>

#include "ops/backend.h"
#include "ops/default_rule.h"
#include "ops/quiet.h"
#include "ops/switch.h"

namespace sdpa_memeff::ops {
namespace {

using enum at::SDPBackend;
using Order = std::array<at::SDPBackend, at::num_sdp_backends>;

// PyTorch starts with the first of these, and moves to the second on GPUs where it prefers cuDNN.
bool is_stock_order(Order order) {
  const auto end = std::remove(order.begin(), order.end(), overrideable);
  const auto is = [&](std::array<at::SDPBackend, 4> stock) {
    return std::equal(order.begin(), end, stock.begin(), stock.end());
  };
  return is({flash_attention, efficient_attention, math, cudnn_attention}) ||
         is({cudnn_attention, flash_attention, efficient_attention, math});
}

// The first call of PyTorch's CUDA chooser sets the priority order, over any that the user has set. Get that over with.
// Nothing here may wait for another thread: the chooser can take the GIL when it is given fake tensors.
void settle_priority_order(const UserCall& call) {
  static std::atomic<bool> settled = false;
  if (settled.load(std::memory_order_relaxed) || settled.exchange(true)) return;
  const Order before = at::globalContext().sDPPriorityOrder();
  try {
    const QuietScope quiet;
    if constexpr (kWithCuda) at::native::_fused_sdp_choice_cuda(call.query, call.key, call.value);
  } catch (const c10::Error&) {
    // None of the enabled backends accepts these tensors, but the order has been set.
  }
  if (!is_stock_order(before)) {
    std::vector<int64_t> numbers;
    for (const at::SDPBackend backend : before) numbers.push_back(static_cast<int64_t>(backend));
    at::globalContext().setSDPPriorityOrder(numbers);
  }
}

// The first backend ahead of "efficient" that is switched on and accepts the call.
std::optional<at::SDPBackend> first_ahead(const Order& order, const Backend& backend, const UserCall& call) {
  for (const at::SDPBackend other : order) {
    if (other == efficient_attention) break;
    const bool is_fused = other == flash_attention || other == cudnn_attention;
    if (is_fused ? backend.stock_accepts(other, call) : other == math && at::globalContext().userEnabledMathSDP()) {
      return other;
    }
  }
  return std::nullopt;
}

bool is_dense(const at::Tensor& tensor) {
  return !tensor.defined() || (!tensor.is_nested() && tensor.layout() == at::kStrided);
}

}  // namespace

std::optional<Route> rule_out(const UserCall& call) {
  const auto stock = [](const char* reason) { return Route{.ours = false, .reason = reason}; };
  if (!is_enabled()) return stock("sdpa_memeff is disabled");
  if (!at::globalContext().userEnabledMemEfficientSDP()) return stock("the efficient backend is switched off");
  if (!is_dense(call.query) || !is_dense(call.key) || !is_dense(call.value) || !is_dense(call.mask)) {
    return stock("PyTorch chooses the backend for nested and sparse tensors");
  }
  if (!is_supported_dtype(call.query.scalar_type())) return stock("the dtype is not float32, float16 or bfloat16");
  if (find_backend(call.query.device())) return std::nullopt;
  if (!call.query.is_cuda()) return stock("the device is neither the CPU nor a CUDA GPU");
  if constexpr (!kWithCuda) {
    TORCH_WARN_ONCE("sdpa_memeff: this build has no CUDA kernels, so PyTorch handles CUDA tensors. ", kHowToGetCuda);
  }
  return stock("this build has no kernels for the GPU");
}

Route choose(const UserCall& call) {
  const Backend& backend = backend_for(call.query.device());
  const bool on_gpu = call.query.is_cuda();
  if (on_gpu) settle_priority_order(call);

  const Order order = at::globalContext().sDPPriorityOrder();
  if (!is_stock_order(order)) {
    return first_ahead(order, backend, call) ? Route{false, "another backend is ahead in the priority order"}
                                             : Route{true, "efficient is the first in the priority order to accept it"};
  }
  if (!at::globalContext().userEnabledFlashSDP()) return {true, "flash is switched off and efficient is on"};
  if (on_gpu && loses_to_stock_efficient(call) && backend.stock_accepts(efficient_attention, call)) {
    return {.ours = false,
            .reason = "PyTorch's own efficient kernel is faster on this kind of fp32 call",
            .to_stock_kernel = true};
  }
  if (on_gpu && beats_flash_and_cudnn(call, backend.compute_capability())) {
    return {true, "the default for this kind of call on this GPU"};
  }
  if (!first_ahead(order, backend, call)) return {true, "PyTorch's flash and cuDNN backends do not accept it"};
  return {false, on_gpu ? "PyTorch's flash or cuDNN backend is the default for this kind of call on this GPU"
                        : "PyTorch's fused CPU kernel accepts it"};
}

}  // namespace sdpa_memeff::ops
