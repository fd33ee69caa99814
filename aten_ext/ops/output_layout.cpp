#include "ops/output_layout.h"

#include <ATen/ops/constant_pad_nd.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <algorithm>
#include <numeric>
#include <ranges>

namespace sdpa_memeff::ops {
namespace {

constexpr int64_t kFlashChannelMultiple = 8;

// Symbolic strides are mostly products of sizes, which divisibility orders without a guard.
bool is_wider_stride(const c10::SymInt& a, const c10::SymInt& b) {
  if (a.is_symbolic() || b.is_symbolic()) {
    if (surely_same(b % a, 0)) return false;
    if (surely_same(a % b, 0)) return true;
  }
  return TORCH_GUARD_OR_FALSE(a.sym_gt(b));
}

}  // namespace

OutputLayout::OutputLayout(StockBackend backend, bool on_gpu, const UserCall& call, c10::SymIntArrayRef leading)
    : call_(&call), leading_(leading), order_(rank() - 1) {
  std::iota(order_.begin(), order_.end(), 0);
  const auto put_rows_outside_heads = [&] { std::swap(order_[rank() - 3], order_[rank() - 2]); };
  switch (backend) {
    case StockBackend::none:
    case StockBackend::math:
      break;
    case StockBackend::efficient:
      put_rows_outside_heads();
      break;
    case StockBackend::cudnn:
      follow_query(/*broadcast_axes_outermost=*/!same(call.query.sym_size(-1), call.value.sym_size(-1)));
      break;
    case StockBackend::flash:
      // On a GPU it pads an odd head dim, which makes the query contiguous, and otherwise works on its transpose.
      padded_ = on_gpu && !same(call.query.sym_size(-1) % kFlashChannelMultiple, 0);
      if (padded_) break;
      if (on_gpu) put_rows_outside_heads();
      follow_query(/*broadcast_axes_outermost=*/false);
      break;
  }
}

// Sorts the axes by the query's strides. As in empty_like(), an axis of stride 0 by default keeps its place.
void OutputLayout::follow_query(bool broadcast_axes_outermost) {
  const c10::SymIntArrayRef strides = call_->query.sym_strides();
  const auto lies_outside = [&](int64_t a, int64_t b) {
    const bool a_is_broadcast = surely_same(strides[a], 0), b_is_broadcast = surely_same(strides[b], 0);
    if (a_is_broadcast || b_is_broadcast) return broadcast_axes_outermost && !b_is_broadcast;
    if (surely_same(strides[a], strides[b])) return surely_same(size(b), 1) && !surely_same(size(a), 1);
    return is_wider_stride(strides[a], strides[b]);
  };
  for (auto outer = order_.begin(); outer != order_.end(); ++outer) {
    for (auto inner = outer + 1; inner != order_.end(); ++inner) {
      if (lies_outside(*inner, *outer)) std::iter_swap(outer, inner);
    }
  }
}

std::optional<OutputLayout> OutputLayout::of_stock(const UserCall& call, c10::SymIntArrayRef leading) {
  using enum StockBackend;
  if (!is_switched_on(math) && !is_switched_on(flash) && !is_switched_on(cudnn)) return std::nullopt;
  const plan::PriorityOrder order = priority_order(call);
  const auto layout_of = [&](StockBackend backend) {
    return OutputLayout(backend, call.query.is_cuda(), call, leading);
  };

  // Asking PyTorch takes microseconds, and is needless if all the backends that might get the call agree.
  std::optional<OutputLayout> common;
  for (const StockBackend backend : order) {
    const Verdict verdict = foresee(call, backend);
    if (verdict == Verdict::refuses) continue;
    OutputLayout layout = layout_of(backend);
    if (common && !common->is_equivalent(layout)) break;
    if (!common) common = std::move(layout);
    if (verdict == Verdict::accepts) return common;
  }
  const auto accepts = [&](StockBackend backend, bool) { return stock_accepts(call, backend); };
  const StockBackend choice = plan::stock_choice(order, accepts, call.may_need_gradients());
  return choice == none ? std::nullopt : std::optional(layout_of(choice));
}

c10::SymInt OutputLayout::size(int64_t axis) const {
  return axis < rank() - 2    ? leading_[axis]
         : axis == rank() - 2 ? call_->query.sym_size(-2)
                              : call_->value.sym_size(-1);
}

c10::SymInt OutputLayout::pitch() const {
  const c10::SymInt channels = size(rank() - 1);
  return padded_ ? (channels / kFlashChannelMultiple + 1) * kFlashChannelMultiple : channels;
}

// Whether the two differ at most in the strides of axes of size 1.
bool OutputLayout::is_equivalent(const OutputLayout& other) const {
  const auto matters = [&](int64_t axis) { return !surely_same(size(axis), 1); };
  return padded_ == other.padded_ &&
         std::ranges::equal(std::views::filter(order_, matters), std::views::filter(other.order_, matters));
}

at::DimVector OutputLayout::strides() const {
  at::DimVector strides(rank(), 1);
  int64_t stride = std::max<int64_t>(pitch().expect_int(), 1);
  for (const int64_t axis : std::views::reverse(order_)) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(size(axis).expect_int(), 1);
  }
  return strides;
}

at::DimVector OutputLayout::folded_strides(const at::Tensor& folded_query) const {
  if (rank() == 4) return strides();
  if (rank() == 3) {  // The lone leading axis has become either the batch or the heads.
    const at::DimVector own = strides();
    return {own[0], own[0], own[1], own[2]};
  }
  // Only the math backend takes other ranks.
  return c10::contiguous_strides(
      {folded_query.size(0), folded_query.size(1), folded_query.size(2), call_->value.size(-1)});
}

at::Tensor OutputLayout::apply(const at::Tensor& out) const {
  bool fits = true;
  c10::SymInt stride = pitch();
  for (const int64_t axis : std::views::reverse(order_)) {
    fits = fits && (surely_same(size(axis), 1) || surely_same(out.sym_stride(axis), stride));
    stride *= size(axis);
  }
  if (fits) return out;

  if (padded_) {
    const c10::SymInt channels = size(rank() - 1);
    return at::constant_pad_nd_symint(out, {0, pitch() - channels}, 0).contiguous().slice_symint(-1, 0, channels);
  }
  if (std::ranges::is_sorted(order_)) return out.contiguous();
  at::DimVector order = order_;
  order.push_back(rank() - 1);
  return out.permute(order).contiguous().permute(inverse_of(order));
}

// For tests without a GPU: the strides that one of PyTorch's backends gives there.
TORCH_LIBRARY_FRAGMENT(sdpa_memeff, library) {
  library.def(
      "gpu_output_strides(str backend, Tensor query, Tensor value) -> int[]",
      [](const std::string& backend, const at::Tensor& query, const at::Tensor& value) {
        TORCH_CHECK(query.dim() == 4, "sdpa_memeff: expected a query of 4 dimensions");
        const at::Tensor no_mask;
        const UserCall call{.query = query, .key = query, .value = value, .mask = no_mask};
        const at::DimVector strides =
            OutputLayout(backend_named(backend), /*on_gpu=*/true, call, query.sym_sizes().slice(0, 2)).strides();
        return std::vector(strides.begin(), strides.end());
      });
}

}  // namespace sdpa_memeff::ops
