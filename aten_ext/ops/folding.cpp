#include "ops/folding.h"

#include <algorithm>
#include <numeric>

#include "ops/masks.h"

namespace sdpa_memeff::ops {
namespace {

at::Tensor expand_leading(const at::Tensor& tensor, c10::SymIntArrayRef leading) {
  const c10::SymIntArrayRef sizes = tensor.sym_sizes();
  if (std::equal(leading.begin(), leading.end(), sizes.begin(), sizes.end() - 2, same)) return tensor;
  at::SymDimVector shape(leading.begin(), leading.end());
  shape.append(sizes.end() - 2, sizes.end());
  return tensor.expand_symint(shape);
}

// The fewest heads that K and V can both be brought to.
c10::SymInt common_heads(const at::Tensor& key, const at::Tensor& value) {
  const c10::SymInt key_heads = broadcast_size(key, -3), value_heads = broadcast_size(value, -3);
  if (same(key_heads, value_heads) || same(value_heads, 1)) return key_heads;
  if (same(key_heads, 1)) return value_heads;
  return std::lcm(key_heads.guard_int(__FILE__, __LINE__), value_heads.guard_int(__FILE__, __LINE__));
}

// A single head is left for expanding.
at::Tensor repeat_heads(const at::Tensor& tensor, const c10::SymInt& heads) {
  const c10::SymInt own = broadcast_size(tensor, -3);
  return same(own, heads) || same(own, 1) ? tensor : tensor.repeat_interleave_symint(heads / own, -3);
}

}  // namespace

Folding::Folding(const UserCall& call, c10::SymIntArrayRef leading) : leading_(leading) {
  const c10::SymInt key_heads = common_heads(call.key, call.value);
  at::SymDimVector key_leading(leading.begin(), leading.end());
  if (!leading.empty()) key_leading.back() = key_heads;
  query = expand_leading(call.query, leading);
  key = expand_leading(repeat_heads(call.key, key_heads), key_leading);
  value = expand_leading(repeat_heads(call.value, key_heads), key_leading);
  if (call.mask.defined()) {
    mask = with_rank(call.mask.dim() == 0 ? call.mask.to(query.device()) : call.mask, query.dim());
  }
  if (leading.size() == 2) return;

  if (mask.defined()) mask = unexpanded(mask);
  group_axes(!leading.empty() && !same(key_heads, leading.back()));
  for (at::Tensor* tensor : {&query, &key, &value, &mask}) {
    if (tensor->defined()) *tensor = merge_axes(*tensor);
  }
}

// Axes may only be merged if the mask is broadcast along all of them or along none: otherwise it would be copied at its
// expanded size. Q, K and V may be copied instead, because they are linear in the length.
void Folding::group_axes(bool grouped_heads) {
  const int64_t axes = std::ssize(leading_);
  order_.resize(axes + 2);
  std::iota(order_.begin(), order_.end(), 0);
  // A lone axis is the batch where it can be, which makes the output contiguous.
  batch_axes_ = axes < 2 ? axes - grouped_heads : axes - 1;
  if (!mask.defined() || axes < 3) return;

  const auto varies = [&](int64_t axis) { return !same(mask.sym_size(axis), 1); };
  const auto is_broadcast = [&](int64_t axis) { return !varies(axis) && !same(leading_[axis], 1); };
  const auto first = order_.begin(), last = first + axes - 1;
  if (std::none_of(first, last, varies) || std::none_of(first, last, is_broadcast)) return;
  // The last axis stays last, so that query head h still reads key head h / group.
  const bool heads_vary = varies(axes - 1);
  batch_axes_ = std::stable_partition(first, last, [&](int64_t axis) { return varies(axis) != heads_vary; }) - first;
}

at::Tensor Folding::merge_axes(const at::Tensor& tensor) const {
  c10::SymInt batch = 1, heads = 1;
  for (size_t place = 0; place < leading_.size(); ++place) {
    (place < batch_axes_ ? batch : heads) *= tensor.sym_size(order_[place]);
  }
  const at::Tensor ordered = std::is_sorted(order_.begin(), order_.end()) ? tensor : tensor.permute(order_);
  return ordered.reshape_symint({batch, heads, tensor.sym_size(-2), tensor.sym_size(-1)});
}

at::Tensor Folding::unfold(const at::Tensor& out) const {
  if (order_.empty()) return out;
  at::SymDimVector shape;
  for (size_t place = 0; place < leading_.size(); ++place) shape.push_back(leading_[order_[place]]);
  shape.append({out.sym_size(2), out.sym_size(3)});
  const at::Tensor ordered = out.reshape_symint(shape);
  if (std::is_sorted(order_.begin(), order_.end())) return ordered;
  at::DimVector inverse(order_.size());
  for (size_t place = 0; place < order_.size(); ++place) inverse[order_[place]] = static_cast<int64_t>(place);
  return ordered.permute(inverse);
}

}  // namespace sdpa_memeff::ops
