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
at::Tensor stand_in(const at::Tensor& like, int64_t rank, bool requires_grad) {
  if (!like.defined()) return like;
  at::SymDimVector sizes(like.sym_sizes()), strides(like.sym_strides());
  while (std::ssize(sizes) < rank) {
    strides.insert(strides.begin(), sizes.empty() ? 1 : sizes[0] * strides[0]);
    sizes.insert(sizes.begin(), 1);
  }
  const c10::DispatchKeySet keys(like.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(keys, like.dtype(), like.device());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, like.sym_storage_offset());
  if (requires_grad && like.is_floating_point()) tensor.set_requires_grad(true);
  return tensor;
}

bool has_rank(const UserCall& call, int64_t rank) {
  return call.query.dim() == rank && call.key.dim() == rank && call.value.dim() == rank;
}

bool is_given_a_batch(const UserCall& call) { return kStockFusesThreeDimensions && has_rank(call, 3); }

bool surely_refuses(const UserCall& call, StockBackend backend) {
  if (!has_rank(call, 4) && !is_given_a_batch(call)) return true;
  // PyTorch's predicates would throw on a mask that lacks a dimension which they look at.
  const int64_t fewest_mask_dims = is_given_a_batch(call) ? 0 : backend == StockBackend::efficient ? 1 : 2;
  if (call.mask.defined() && call.mask.dim() < fewest_mask_dims) return true;
  if (call.query.is_cpu()) return backend != StockBackend::flash || call.dropout_p > 0;
  if (backend == StockBackend::efficient) return false;
  return call.query.scalar_type() == at::kFloat || (backend == StockBackend::flash && call.mask.defined());
}

// The commonest calls, which every version of a backend accepts on every GPU that we have kernels for.
bool surely_accepts(const UserCall& call, StockBackend backend) {
  const at::Tensor &query = call.query, &key = call.key, &value = call.value;
  const auto is_regular = [&](const at::Tensor& t) {
    return is_plain(t) && t.numel() > 0 && t.size(0) == query.size(0) && t.size(3) % 8 == 0 && t.stride(3) == 1 &&
           t.storage_offset() % 8 == 0;
  };
  if (!query.is_cuda() || !has_rank(call, 4) || !is_regular(query) || !is_regular(key) || !is_regular(value))
    return false;
  if (key.size(1) != value.size(1)) return false;
  const bool grouped = key.size(1) != query.size(1);
  if (backend == StockBackend::efficient) {
    return !grouped && (!call.mask.defined() || surely_same(call.mask.sym_stride(-1), 1));
  }
  return backend == StockBackend::flash && (!grouped || call.enable_gqa) && query.size(3) == value.size(3) &&
         query.size(3) <= 192 && (!call.is_causal || query.size(2) == key.size(2));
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

Verdict foresee(const UserCall& call, StockBackend backend) {
  if (!is_switched_on(backend)) return Verdict::refuses;
  if (backend == StockBackend::math) return Verdict::accepts;
  if (surely_refuses(call, backend)) return Verdict::refuses;
  return surely_accepts(call, backend) ? Verdict::accepts : Verdict::unknown;
}

bool stock_would_use_math(const UserCall& call) {
  const plan::PriorityOrder order = priority_order(call);
  const std::ranges::subrange ahead(order.begin(), std::ranges::find(order, StockBackend::math));
  const auto is_sure = [&](StockBackend backend) { return foresee(call, backend) == Verdict::accepts; };
  return is_switched_on(StockBackend::math) && std::ranges::none_of(ahead, is_sure) &&
         std::ranges::none_of(ahead, [&](StockBackend backend) { return stock_accepts(call, backend); });
}

bool stock_accepts(const UserCall& call, StockBackend backend, std::optional<bool> if_training) {
  if (const Verdict verdict = foresee(call, backend); verdict != Verdict::unknown) return verdict == Verdict::accepts;
  const DeviceFacts& device = facts_about(call.query.device());
  const bool adds_batch = is_given_a_batch(call);
  const bool supposes = if_training && call.dropout_p > 0;
  if (!supposes && !adds_batch) return device.stock_accepts(backend, call);

  const bool trains = if_training.value_or(call.may_need_gradients());
  const at::AutoGradMode grad_mode(trains);
  const bool mask_trains = call.mask.defined() && (supposes ? trains : call.mask.requires_grad());
  const at::Tensor query = stand_in(call.query, 4, trains), key = stand_in(call.key, 4, false),
                   value = stand_in(call.value, 4, false), mask = stand_in(call.mask, adds_batch ? 4 : 0, mask_trains);
  return device.stock_accepts(backend,
                              {query, key, value, mask, call.dropout_p, call.is_causal, call.scale, call.enable_gqa});
}

}  // namespace sdpa_memeff::ops
