// Who gets a call to F.scaled_dot_product_attention: our kernels, or whatever PyTorch would have picked.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

namespace sdpa_memeff::plan {

enum class StockBackend { none, math, flash, efficient, cudnn };
using PriorityOrder = std::array<StockBackend, 4>;

enum class MaskKind { none, boolean, additive };

// The sizes of Q, K and V as wholes.
struct Volume {
  int64_t longest_axis;
  int64_t query_elements;
  int64_t key_elements;
  int64_t value_elements;
};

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
  std::optional<Volume> volume;  // Unknown unless the call is eager.
  MaskKind mask;
  bool dropout;
  bool trains;  // Gradients may be needed.
  PriorityOrder order;
  bool flash_enabled;

  bool is_wider_than(int64_t channels) const { return head_dim > channels || value_dim > channels; }
};

struct Route {
  bool ours;
  const char* reason;
  bool to_stock_kernel = false;  // If PyTorch picks the efficient op, its own kernel is to run behind that.
};

// --- The rules that come from measurements. They apply on a GPU, under PyTorch's default flags.

inline bool is_known_within(std::optional<int64_t> length, int64_t lowest, int64_t highest) {
  return length && lowest <= *length && *length <= highest;
}

// Whether we take the call even if flash or cuDNN would accept it.
template <class Size>
bool beats_flash_and_cudnn(const RouteFacts<Size>& call) {
  if (call.mask != MaskKind::none || call.fp32) return true;
  // The portable kernels are no match for flash attention on its own ground.
  if (call.compute_capability != 90) return false;
  // Past these widths a backward block holds half as many keys, so it adds to dQ twice as often. A call with dropout
  // counts as training even without gradients, because it may be a checkpoint's first pass.
  if (call.trains || call.dropout) return call.head_dim <= 192 && call.value_dim <= 128;
  // Wide heads with few tiles of keys are bound by memory, of which cuDNN gets a little more.
  if (is_known_within(call.queries, 0, 64)) return true;
  return !(is_known_within(call.keys, 65, 128) && call.is_wider_than(80)) &&
         !(is_known_within(call.keys, 65, 768) && call.is_wider_than(128));
}

// Whether PyTorch's own efficient kernel may run a call for us. It gets the gradients of a row of finfo.min wrong,
// its indices overflow, our derivatives could not follow its dropout, and a traced graph would come back to us.
template <class Size>
bool is_safe_with_stock_efficient(const RouteFacts<Size>& call) {
  if (call.dropout || call.mask == MaskKind::additive || !call.volume || !call.queries || !call.keys) return false;
  const auto [longest_axis, query_elements, key_elements, value_elements] = *call.volume;
  if (longest_axis > 1 << 15 || std::max({query_elements, key_elements, value_elements}) >= 1 << 30) return false;
  const Size query_rows = Size(query_elements) / std::max(call.head_dim, Size(1));
  return call.mask == MaskKind::none || query_rows * *call.keys < 1 << 30;
}

// Whether it should.
template <class Size>
bool loses_to_stock_efficient(const RouteFacts<Size>& call) {
  if (!call.fp32 || !is_safe_with_stock_efficient(call)) return false;
  if (call.volume->query_elements + call.volume->key_elements < 1 << 21) return false;  // It is mostly launches.
  // Few queries leave most of a portable block idle, and past 256 channels it finds the scores more than once.
  if (!call.trains) return call.is_wider_than(256) && *call.queries <= 64;
  // The passes that cut the inputs into pieces take longer than short sequences give back.
  const int64_t longest = std::max(*call.queries, *call.keys);
  return call.is_wider_than(128) && (longest <= 128 || call.is_wider_than(4 * longest - 1));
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
  if (on_gpu && loses_to_stock_efficient(call) && accepts(StockBackend::efficient, call.trains)) {
    return {.ours = false,
            .reason = "PyTorch's own efficient kernel is faster on this kind of fp32 call",
            .to_stock_kernel = true};
  }
  if (on_gpu && beats_flash_and_cudnn(call)) return {true, "the default for this kind of call on this GPU"};
  if (!is_taken_ahead(call, accepts)) return {true, "PyTorch's flash and cuDNN backends do not accept it"};
  return {false, on_gpu ? "PyTorch's flash or cuDNN backend is the default for this kind of call on this GPU"
                        : "PyTorch's fused CPU kernel accepts it"};
}

}  // namespace sdpa_memeff::plan
