// Who gets a call to F.scaled_dot_product_attention: our kernels, or whatever PyTorch would have picked.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "plan/tuning_h100.h"

namespace sdpa_memeff::plan {

enum class StockBackend { none, math, flash, efficient, cudnn };
using PriorityOrder = std::array<StockBackend, 4>;

// A well-formed call of any rank, on a device that we have kernels for, with the efficient backend switched on.
// `Size` is an integer, or a symbolic one that adds a guard to a compiled graph when it is compared.
template <class Size>
struct RouteFacts {
  int compute_capability;  // 90 for sm90, and 0 for the CPU.
  bool fp32;
  Size head_dim;
  Size value_dim;
  std::optional<int64_t> queries;  // Unknown when symbolic, so that a graph gets no guard on a length.
  std::optional<int64_t> keys;
  bool masked;
  bool dropout;
  bool trains;  // Gradients may be needed.
  PriorityOrder order;
  bool flash_enabled;
  const Tuning& tuning;
};

struct Route {
  bool ours;
  const char* reason;
};

// --- The rules that come from measurements. They apply on a GPU, under PyTorch's default flags.

// Whether we take the call even if flash or cuDNN would accept it.
template <class Size>
bool beats_flash_and_cudnn(const RouteFacts<Size>& call) {
  if (call.compute_capability / 10 == 10) return false;  // There cuDNN has instructions that we lack.
  if (call.masked || call.fp32) return true;
  // The portable kernels are no match for flash attention on its own ground.
  if (call.compute_capability != 90) return false;
  // A call with dropout counts as training even without gradients, because it may be a checkpoint's first pass.
  if (call.trains || call.dropout) return true;
  // Wide heads with few tiles of keys are bound by memory, of which cuDNN gets a little more.
  if (call.queries && *call.queries <= 64) return true;
  const Tuning& tuning = call.tuning;
  const auto is_short_and_wide = [&](double most_keys, double channels) {
    const auto width = static_cast<int64_t>(channels);
    return call.keys && tuning.cudnn_fewest_keys <= *call.keys && *call.keys <= most_keys &&
           (call.head_dim > width || call.value_dim > width);
  };
  return !is_short_and_wide(tuning.cudnn_keys, tuning.cudnn_channels) &&
         !is_short_and_wide(tuning.cudnn_keys_wide, tuning.cudnn_channels_wide);
}

// --- The route. `accepts(backend, trains)` says whether one of PyTorch's backends is switched on and would accept the
// call, with or without gradients. It is a function because asking PyTorch takes time, and most calls need no answer.

// PyTorch starts with the first of these, and moves to the second on GPUs where it prefers cuDNN.
inline bool is_stock_order(const PriorityOrder& order) {
  using enum StockBackend;
  return order == PriorityOrder{flash, efficient, math, cudnn} || order == PriorityOrder{cudnn, flash, efficient, math};
}

// The backend that PyTorch would choose without us, from among those that precede `end`.
template <class Accepts>
StockBackend stock_choice(const PriorityOrder& order, const Accepts& accepts, bool trains,
                          StockBackend end = StockBackend::none) {
  for (const StockBackend backend : order) {
    if (backend == end) break;
    if (accepts(backend, trains)) return backend;
  }
  return StockBackend::none;
}

// Whether a backend ahead of "efficient" gets the call. Each backend has a dropout stream of its own, and reentrant
// checkpointing makes a call first without gradients and then with them, so with dropout one backend must get both.
template <class Size, class Accepts>
bool is_taken_ahead(const RouteFacts<Size>& call, const Accepts& accepts) {
  const auto first = [&](bool trains) { return stock_choice(call.order, accepts, trains, StockBackend::efficient); };
  const StockBackend ahead = first(call.trains || call.dropout);
  return ahead != StockBackend::none && (!call.dropout || ahead == first(/*trains=*/false));
}

template <class Size, class Accepts>
Route choose_route(const RouteFacts<Size>& call, const Accepts& accepts) {
  const bool on_gpu = call.compute_capability != 0;
  if (!is_stock_order(call.order)) {
    return is_taken_ahead(call, accepts) ? Route{false, "another backend is ahead in the priority order"}
                                         : Route{true, "efficient is the first in the priority order to accept it"};
  }
  if (!call.flash_enabled) return {true, "flash is switched off and efficient is on"};
  if (on_gpu && beats_flash_and_cudnn(call)) return {true, "the default for this kind of call on this GPU"};
  if (!is_taken_ahead(call, accepts)) return {true, "PyTorch's flash and cuDNN backends do not accept it"};
  return {false, on_gpu ? "PyTorch's flash or cuDNN backend is the default for this kind of call on this GPU"
                        : "PyTorch's fused CPU kernel accepts it"};
}

}  // namespace sdpa_memeff::plan
