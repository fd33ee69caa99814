#include "ops/folding.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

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

// The offsets when `samples` of so many rows, each divided in this way, are themselves laid end to end.
at::Tensor repeat_starts(const at::Tensor& starts, const c10::SymInt& samples, const c10::SymInt& rows) {
  const at::Tensor first_rows = at::arange(samples, starts.options()).mul(rows).unsqueeze(1);
  return at::constant_pad_nd(first_rows.add(starts.slice(0, 1)).flatten(), {1, 0});
}

// Whether the offsets are all that the sequences have of their own, and are known to leave no spare rows.
bool can_repeat_starts(const Call& call) {
  return call.max_queries && !call.unverified && !call.key_counts.defined() &&
         !(call.alibi_slopes.defined() && call.alibi_slopes.dim() > 1);
}

// Copies nothing when tokens are outermost.
void lay_samples_end_to_end(Call& call) {
  const c10::SymInt samples = call.query.sym_size(0);
  call.query_starts = repeat_starts(call.query_starts, samples, call.query.sym_size(2));
  call.key_starts = repeat_starts(call.key_starts, samples, call.key.sym_size(2));
  for (at::Tensor* rows : {&call.query, &call.key, &call.value}) {
    *rows = rows->transpose(1, 2).flatten(0, 1).unsqueeze(0).transpose(1, 2);
  }
}

// Serves any offsets, but copies unless the heads lie outside the tokens.
void put_samples_among_heads(Call& call) {
  const c10::SymInt samples = call.query.sym_size(0);
  for (at::Tensor* numbers : {&call.alibi_slopes, &call.sinks}) {
    if (numbers->defined() && !same(broadcast_size(*numbers, -1), 1)) *numbers = numbers->tile_symint({samples});
  }
  for (at::Tensor* rows : {&call.query, &call.key, &call.value}) *rows = rows->flatten(0, 1).unsqueeze(0);
}

}  // namespace

Folding::Folding(Call call, c10::SymIntArrayRef leading) : call_(std::move(call)), leading_(leading) {
  call_.query = expand_leading(call_.query, leading);
  if (call_.paged()) return;
  const c10::SymInt key_heads = common_heads(call_.key, call_.value);
  at::SymDimVector key_leading(leading.begin(), leading.end());
  if (!leading.empty()) key_leading.back() = key_heads;
  call_.key = expand_leading(repeat_heads(call_.key, key_heads), key_leading);
  call_.value = expand_leading(repeat_heads(call_.value, key_heads), key_leading);
  const int64_t axes = std::ssize(leading);
  for (at::Tensor* scores : {&call_.mask, &call_.bias, &call_.key_ranges}) {
    if (!scores->defined()) continue;
    *scores = with_rank(scores->dim() == 0 ? scores->to(call_.query.device()) : *scores, axes + 2);
    if (axes != 2) *scores = unexpanded(*scores);
  }
  if (axes == 2) return;

  for (at::Tensor* numbers : {&call_.alibi_slopes, &call_.sinks}) {
    if (numbers->defined() && !call_.packed()) *numbers = with_rank(*numbers, axes);
  }
  order_.resize(axes + 2);
  std::iota(order_.begin(), order_.end(), 0);
  // A lone axis is the batch where it can be, which makes the output contiguous.
  batch_axes_ = axes == 0 || (axes == 1 && same(key_heads, leading.back())) ? axes : axes - 1;
  // Q, K and V are linear in the length, so they may be copied into an order that suits a bias or a mask.
  if (!spares(call_.bias)) group_axes(call_.bias);
  if (!spares(call_.mask)) group_axes(call_.mask);
}

bool Folding::can_fold() const {
  const at::Tensor& ranges = call_.key_ranges;
  const auto has_one_range = [&](int64_t axis) { return same(ranges.sym_size(axis), 1); };
  if (ranges.defined() && !order_.empty() && !std::ranges::all_of(head_axes(), has_one_range)) return false;
  return spares(call_.mask) && spares(call_.bias);
}

// Merging these axes would copy the tensor at its expanded size, since it varies along some and is broadcast along
// others.
bool Folding::is_mixed(const at::Tensor& scores, c10::IntArrayRef axes) const {
  const auto varies = [&](int64_t axis) { return !same(scores.sym_size(axis), 1); };
  const auto is_broadcast = [&](int64_t axis) { return !varies(axis) && !same(leading_[axis], 1); };
  return axes.size() > 1 && std::ranges::any_of(axes, varies) && std::ranges::any_of(axes, is_broadcast);
}

// One that is linear in the length may be expanded.
bool Folding::spares(const at::Tensor& scores) const {
  if (!scores.defined() || order_.empty() || same(scores.sym_size(-1), 1) || same(scores.sym_size(-2), 1)) return true;
  if (std::ranges::any_of(leading_, [](const c10::SymInt& size) { return same(size, 0); })) return true;
  return !is_mixed(scores, batch_axes()) && !is_mixed(scores, head_axes());
}

// The last axis stays last, so that query head h still reads key head h / group. The axes that are like it join it.
void Folding::group_axes(const at::Tensor& scores) {
  const auto varies = [&](int64_t axis) { return !same(scores.sym_size(axis), 1); };
  const auto first = order_.begin(), last = order_.end() - 3;
  std::sort(first, last);
  batch_axes_ = std::stable_partition(first, last, [&](int64_t axis) { return varies(axis) != varies(*last); }) - first;
}

std::vector<Call> Folding::unbind() const {
  std::vector<Call> samples(leading_[0].guard_int(__FILE__, __LINE__), call_);
  for (at::Tensor Call::* member : {&Call::query, &Call::key, &Call::value, &Call::mask, &Call::bias, &Call::key_ranges,
                                    &Call::alibi_slopes, &Call::sinks}) {
    if (!(call_.*member).defined()) continue;
    const std::vector<at::Tensor> parts = (call_.*member).unbind();
    for (size_t sample = 0; sample < samples.size(); ++sample) samples[sample].*member = parts[sample % parts.size()];
  }
  return samples;
}

at::Tensor Folding::merge_axes(const at::Tensor& tensor) const {
  c10::SymInt batch = 1, heads = 1;
  for (const int64_t axis : batch_axes()) batch *= tensor.sym_size(axis);
  for (const int64_t axis : head_axes()) heads *= tensor.sym_size(axis);
  const at::Tensor ordered = std::ranges::is_sorted(order_) ? tensor : tensor.permute(order_);
  return ordered.reshape_symint({batch, heads, tensor.sym_size(-2), tensor.sym_size(-1)});
}

at::Tensor Folding::merge_axes_of_scores(const at::Tensor& scores) const {
  at::SymDimVector sizes(scores.sym_sizes().slice(0, leading_.size()));
  for (const c10::IntArrayRef axes : {batch_axes(), head_axes()}) {
    if (!is_mixed(scores, axes)) continue;
    for (const int64_t axis : axes) sizes[axis] = leading_[axis];
  }
  return merge_axes(expand_leading(scores, sizes));
}

Call Folding::fold() const {
  Call call = call_;
  if (!order_.empty()) {
    for (at::Tensor* rows : {&call.query, &call.key, &call.value}) *rows = merge_axes(*rows);
    for (at::Tensor* scores : {&call.mask, &call.bias, &call.key_ranges}) {
      if (scores->defined()) *scores = merge_axes_of_scores(*scores);
    }
    for (at::Tensor* numbers : {&call.alibi_slopes, &call.sinks}) {
      if (!numbers->defined() || call.packed()) continue;
      *numbers = merge_axes_of_scores(numbers->unsqueeze(-1).unsqueeze(-1)).flatten(1);
    }
  }
  if (call.packed() && !same(call.query.sym_size(0), 1)) {
    can_repeat_starts(call) ? lay_samples_end_to_end(call) : put_samples_among_heads(call);
  }
  return call;
}

at::Tensor Folding::unfold(at::Tensor out) const {
  if (call_.packed()) {
    const c10::SymInt samples =
        std::accumulate(leading_.begin(), leading_.end() - 1, c10::SymInt(1), std::multiplies());
    const at::Tensor by_row = out.squeeze(0).transpose(0, 1);
    if (can_repeat_starts(call_)) {
      out = by_row.unflatten_symint(0, {samples, call_.query.sym_size(-2)}).transpose(1, 2);
    } else if (!same(samples, 1)) {
      out = by_row.unflatten_symint(1, {samples, leading_.back()}).transpose(0, 1).contiguous().transpose(1, 2);
    }
  }
  if (order_.empty()) return out;
  at::SymDimVector shape;
  for (size_t place = 0; place < leading_.size(); ++place) shape.push_back(leading_[order_[place]]);
  shape.append({out.sym_size(2), out.sym_size(3)});
  const at::Tensor ordered = out.reshape_symint(shape);
  return std::ranges::is_sorted(order_) ? ordered : ordered.permute(inverse_of(order_));
}

}  // namespace sdpa_memeff::ops
