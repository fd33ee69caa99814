#include "ops/folding.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/searchsorted.h>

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

// Copies nothing when there is one sample, or when tokens are outermost.
void lay_samples_end_to_end(Call& call) {
  const c10::SymInt samples = call.query.sym_size(0);
  if (same(samples, 1)) return;
  call.query_starts = repeat_starts(call.query_starts, samples, call.query.sym_size(2));
  call.key_starts = repeat_starts(call.key_starts, samples, call.key.sym_size(2));
  for (at::Tensor* rows : {&call.query, &call.key, &call.value}) {
    *rows = rows->transpose(1, 2).flatten(0, 1).unsqueeze(0).transpose(1, 2);
  }
}

}  // namespace

Folding::Folding(Call call, c10::SymIntArrayRef leading) : call_(std::move(call)), leading_(leading) {
  const c10::SymInt key_heads = common_heads(call_.key, call_.value);
  at::SymDimVector key_leading(leading.begin(), leading.end());
  if (!leading.empty()) key_leading.back() = key_heads;
  call_.query = expand_leading(call_.query, leading);
  call_.key = expand_leading(repeat_heads(call_.key, key_heads), key_leading);
  call_.value = expand_leading(repeat_heads(call_.value, key_heads), key_leading);
  const int64_t axes = std::ssize(leading);
  for (at::Tensor* scores : {&call_.mask, &call_.bias}) {
    if (!scores->defined()) continue;
    *scores = with_rank(scores->dim() == 0 ? scores->to(call_.query.device()) : *scores, axes + 2);
    if (axes != 2) *scores = unexpanded(*scores);
  }
  if (axes == 2) return;

  order_.resize(axes + 2);
  std::iota(order_.begin(), order_.end(), 0);
  // A lone axis is the batch where it can be, which makes the output contiguous.
  batch_axes_ = axes == 0 || (axes == 1 && same(key_heads, leading.back())) ? axes : axes - 1;
  // Q, K and V are linear in the length, so they may be copied into an order that suits a bias or a mask.
  if (!spares(call_.bias)) group_axes(call_.bias);
  if (!spares(call_.mask)) group_axes(call_.mask);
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
  for (at::Tensor Call::* member : {&Call::query, &Call::key, &Call::value, &Call::mask, &Call::bias}) {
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
    for (at::Tensor* scores : {&call.mask, &call.bias}) {
      if (scores->defined()) *scores = merge_axes_of_scores(*scores);
    }
  }
  if (call.packed()) lay_samples_end_to_end(call);
  return call;
}

at::Tensor Folding::unfold(at::Tensor out) const {
  if (call_.packed()) {
    const c10::SymInt samples =
        std::accumulate(leading_.begin(), leading_.end() - 1, c10::SymInt(1), std::multiplies());
    out = out.squeeze(0).transpose(0, 1).unflatten_symint(0, {samples, call_.query.sym_size(-2)}).transpose(1, 2);
  }
  if (order_.empty()) return out;
  at::SymDimVector shape;
  for (size_t place = 0; place < leading_.size(); ++place) shape.push_back(leading_[order_[place]]);
  shape.append({out.sym_size(2), out.sym_size(3)});
  const at::Tensor ordered = out.reshape_symint(shape);
  return std::ranges::is_sorted(order_) ? ordered : ordered.permute(inverse_of(order_));
}

// Gives it a last dimension of size 1, like an output's channels.
at::Tensor Folding::unfold_logsumexp(const at::Tensor& logsumexp, const Call& folded) const {
  const c10::SymInt queries = folded.query.sym_size(2);
  if (!folded.packed()) return unfold(logsumexp.slice_symint(2, 0, queries).unsqueeze(3));
  const at::Tensor starts = folded.query_starts.to(at::kLong), rows = at::arange(queries, starts.options());
  const at::Tensor sequences = at::searchsorted(starts, rows, /*out_int32=*/false, /*right=*/true).sub(1);
  const c10::List<std::optional<at::Tensor>> places({sequences, rows.sub(starts.index_select(0, sequences))});
  const at::Tensor by_row = logsumexp.transpose(1, 2).index(places);  // [rows, heads]
  return unfold(by_row.t().unsqueeze(0).unsqueeze(3));
}

}  // namespace sdpa_memeff::ops
