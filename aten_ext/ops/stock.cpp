#include "ops/stock.h"

#include <ATen/Context.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

#include <algorithm>
#include <atomic>

#include "ops/backend.h"
#include "ops/quiet.h"

namespace sdpa_memeff::ops {
namespace {

constexpr std::array kBackendNames{"none", "math", "flash", "efficient", "cudnn"};  // In the order of StockBackend.

using TorchOrder = std::array<at::SDPBackend, at::num_sdp_backends>;

plan::PriorityOrder from_torch(const TorchOrder& backends) {
  plan::PriorityOrder order{};
  auto next = order.begin();
  for (const at::SDPBackend backend : backends) {
    if (next == order.end()) break;
    if (backend == at::SDPBackend::math) *next++ = StockBackend::math;
    if (backend == at::SDPBackend::flash_attention) *next++ = StockBackend::flash;
    if (backend == at::SDPBackend::efficient_attention) *next++ = StockBackend::efficient;
    if (backend == at::SDPBackend::cudnn_attention) *next++ = StockBackend::cudnn;
  }
  return order;
}

// The first call of PyTorch's CUDA chooser sets the priority order, over any that the user has set. Get that over with.
// Nothing here may wait for another thread: the chooser can take the GIL when it is given fake tensors.
void settle_priority_order(const UserCall& call) {
  static std::atomic<bool> settled = false;
  if (settled.load(std::memory_order_relaxed) || settled.exchange(true)) return;
  const TorchOrder before = at::globalContext().sDPPriorityOrder();
  try {
    const QuietScope quiet;
    if constexpr (kWithCuda) at::native::_fused_sdp_choice_cuda(call.query, call.key, call.value);
  } catch (const c10::Error&) {
    // None of the enabled backends accepts these tensors, but the order has been set.
  }
  if (!plan::is_stock_order(from_torch(before))) {
    std::vector<int64_t> numbers;
    for (const at::SDPBackend backend : before) numbers.push_back(static_cast<int64_t>(backend));
    at::globalContext().setSDPPriorityOrder(numbers);
  }
}

// A tensor with no data, for a predicate to look at. No mode or tracer sees it being made.
at::Tensor stand_in(const at::Tensor& like, bool requires_grad) {
  if (!like.defined()) return like;
  const c10::DispatchKeySet keys(like.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(keys, like.dtype(), like.device());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sym_sizes(), like.sym_strides(), like.sym_storage_offset());
  if (requires_grad && like.is_floating_point()) tensor.set_requires_grad(true);
  return tensor;
}

// PyTorch's predicates throw on a mask that lacks a dimension which they look at.
bool ask(const UserCall& call, StockBackend backend) {
  if (call.mask.defined() && call.mask.dim() < (backend == StockBackend::efficient ? 1 : 2)) return false;
  return backend_for(call.query.device()).stock_accepts(backend, call);
}

}  // namespace

const char* name_of(StockBackend backend) { return kBackendNames[static_cast<size_t>(backend)]; }

StockBackend backend_named(const std::string& name) {
  const auto found = std::find(kBackendNames.begin(), kBackendNames.end(), name);
  TORCH_CHECK(found != kBackendNames.end(), "sdpa_memeff: PyTorch has no backend named ", name);
  return static_cast<StockBackend>(found - kBackendNames.begin());
}

plan::PriorityOrder priority_order(const UserCall& call) {
  if (call.query.is_cuda()) settle_priority_order(call);
  return from_torch(at::globalContext().sDPPriorityOrder());
}

bool is_switched_on(StockBackend backend) {
  const at::Context& torch = at::globalContext();
  switch (backend) {
    case StockBackend::math:
      return torch.userEnabledMathSDP();
    case StockBackend::flash:
      return torch.userEnabledFlashSDP();
    case StockBackend::efficient:
      return torch.userEnabledMemEfficientSDP();
    case StockBackend::cudnn:
      return torch.userEnabledCuDNNSDP();
    case StockBackend::none:
      break;
  }
  return false;
}

bool stock_accepts(const UserCall& call, StockBackend backend, bool trains) {
  if (!is_switched_on(backend)) return false;
  if (backend == StockBackend::math) return true;
  if (call.dropout_p == 0) return ask(call, backend);
  const at::AutoGradMode grad_mode(trains);
  const at::Tensor query = stand_in(call.query, trains), mask = stand_in(call.mask, trains);
  return ask({query, call.key, call.value, mask, call.dropout_p, call.is_causal, call.scale, call.enable_gqa}, backend);
}

}  // namespace sdpa_memeff::ops
