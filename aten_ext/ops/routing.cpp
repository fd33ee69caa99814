#include "ops/routing.h"

#include <torch/library.h>

#include <algorithm>
#include <string>
#include <vector>

#include "ops/backend.h"
#include "ops/stock.h"

namespace sdpa_memeff::ops {
namespace {

plan::Volume volume_of(at::IntArrayRef query, at::IntArrayRef key, at::IntArrayRef value) {
  return {.longest_axis = std::max({std::ranges::max(query), std::ranges::max(key), std::ranges::max(value)}),
          .query_elements = c10::multiply_integers(query),
          .key_elements = c10::multiply_integers(key),
          .value_elements = c10::multiply_integers(value)};
}

plan::MaskKind mask_kind(std::optional<at::ScalarType> dtype) {
  if (!dtype) return plan::MaskKind::none;
  return dtype == at::kBool ? plan::MaskKind::boolean : plan::MaskKind::additive;
}

plan::RouteFacts<c10::SymInt> facts_of(const UserCall& call) {
  const at::Tensor &query = call.query, &key = call.key, &value = call.value;
  const bool is_eager = !under_mode() && is_plain(query) && is_plain(key) && is_plain(value);
  return {.compute_capability = backend_for(query.device()).compute_capability(),
          .fp32 = query.scalar_type() == at::kFloat,
          .head_dim = query.sym_size(-1),
          .value_dim = value.sym_size(-1),
          .queries = query.sym_size(-2).maybe_as_int(),
          .keys = key.sym_size(-2).maybe_as_int(),
          .volume = is_eager ? std::optional(volume_of(query.sizes(), key.sizes(), value.sizes())) : std::nullopt,
          .mask = mask_kind(call.mask.defined() ? std::optional(call.mask.scalar_type()) : std::nullopt),
          .dropout = call.dropout_p > 0,
          .trains = call.may_need_gradients(),
          .order = priority_order(call),
          .flash_enabled = is_switched_on(StockBackend::flash)};
}

// The route of an eager call on a device that need not exist. `inference` and `training` list the backends that accept
// it. Returns ours, the reason, whether PyTorch's efficient kernel is to run, and the backend that PyTorch would
// choose.
std::tuple<bool, std::string, bool, std::string> route_of_facts(
    int64_t compute_capability, at::ScalarType dtype, at::IntArrayRef query, at::IntArrayRef key, at::IntArrayRef value,
    std::optional<at::ScalarType> mask, bool dropout, bool trains, const std::vector<std::string>& order,
    bool flash_enabled, const std::vector<std::string>& inference, const std::vector<std::string>& training) {
  TORCH_CHECK(query.size() >= 2 && key.size() >= 2 && value.size() >= 2 && order.size() == 4,
              "sdpa_memeff: expected shapes of at least 2 dimensions, and an order of 4 backends");
  plan::RouteFacts<int64_t> facts{.compute_capability = static_cast<int>(compute_capability),
                                  .fp32 = dtype == at::kFloat,
                                  .head_dim = query.back(),
                                  .value_dim = value.back(),
                                  .queries = query[query.size() - 2],
                                  .keys = key[key.size() - 2],
                                  .volume = volume_of(query, key, value),
                                  .mask = mask_kind(mask),
                                  .dropout = dropout,
                                  .trains = trains,
                                  .flash_enabled = flash_enabled};
  std::ranges::transform(order, facts.order.begin(), backend_named);
  const auto accepts = [&](StockBackend backend, bool with_gradients) {
    return std::ranges::count(with_gradients ? training : inference, backend, backend_named) > 0;
  };
  const Route route = plan::choose_route(facts, accepts);
  return {route.ours, route.reason, route.to_stock_kernel, name_of(plan::stock_choice(facts.order, accepts, trains))};
}

bool is_dense(const at::Tensor& tensor) {
  return !tensor.defined() || (!tensor.is_nested() && tensor.layout() == at::kStrided);
}

bool is_dense(const UserCall& call) {
  return is_dense(call.query) && is_dense(call.key) && is_dense(call.value) && is_dense(call.mask);
}

}  // namespace

bool is_within_reach(const UserCall& call) { return is_dense(call) && has_kernels_for(call.query); }

std::optional<Route> rule_out(const UserCall& call, bool enabled) {
  const auto stock = [](const char* reason) { return Route{.ours = false, .reason = reason}; };
  if (!enabled) return stock("sdpa_memeff is disabled");
  if (!is_switched_on(StockBackend::efficient)) return stock("the efficient backend is switched off");
  if (!is_dense(call)) return stock("PyTorch chooses the backend for nested and sparse tensors");
  if (!is_supported_dtype(call.query.scalar_type())) return stock("the dtype is not float32, float16 or bfloat16");
  if (find_backend(call.query.device())) return std::nullopt;
  if (!call.query.is_cuda()) return stock("the device is neither the CPU nor a CUDA GPU");
  return stock("this build has no kernels for the GPU");
}

Route choose(const UserCall& call) {
  return plan::choose_route(facts_of(call),
                            [&](StockBackend backend, bool trains) { return stock_accepts(call, backend, trains); });
}

TORCH_LIBRARY_FRAGMENT(sdpa_memeff, library) {
  library.def(
      "route(int compute_capability, ScalarType dtype, int[] query, int[] key, int[] value, ScalarType? mask, "
      "bool dropout, bool trains, str[] order, bool flash_enabled, str[] inference, str[] training) "
      "-> (bool, str, bool, str)",
      &route_of_facts);
}

}  // namespace sdpa_memeff::ops
