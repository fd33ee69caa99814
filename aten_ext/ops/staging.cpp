#include "ops/staging.h"

#include <algorithm>

#include "ops/recomputation.h"

namespace sdpa_memeff::ops {
namespace {

// The views serve inputs too. Asking for a mutable pointer would copy a copy-on-write tensor.
void* address(const at::Tensor& tensor) { return const_cast<void*>(tensor.const_data_ptr()); }

// Of dimension `dim` < 0. It is 0 where the tensor is broadcast.
int64_t broadcast_stride(const at::Tensor& tensor, int64_t dim) {
  return -dim > tensor.dim() || tensor.size(dim) == 1 ? 0 : tensor.stride(dim);
}

// The checks have seen to it that sizes fit.
int to_int(int64_t size) { return static_cast<int>(size); }

}  // namespace

DType kernel_dtype(at::ScalarType dtype) {
  switch (dtype) {
    case at::kHalf:
      return DType::f16;
    case at::kBFloat16:
      return DType::bf16;
    case at::kFloat:
      return DType::f32;
    case at::kBool:
      return DType::boolean;
    case kBitsDtype:
      return DType::bits;
    default:
      TORCH_CHECK(false, "sdpa_memeff: no kernel reads ", dtype);
  }
}

ScoreView score_view(const at::Tensor& scores) {
  if (!scores.defined()) return {};
  const auto stride = [&](int64_t dim) { return broadcast_stride(scores, dim); };
  return {address(scores), kernel_dtype(scores.scalar_type()), stride(-4), stride(-3), stride(-2), stride(-1)};
}

StatView stat_view(const at::Tensor& stats, const Call& call) {
  if (!stats.defined()) return {};
  float* data = static_cast<float*>(address(stats));
  const int heads = to_int(stats.size(1)), length = to_int(stats.size(2));
  return call.has_packed_stats() ? StatView::packed(data, length) : StatView::dense(data, heads, length);
}

Problem with_shared_heads_merged(Problem problem, bool trains) {
  if (trains && problem.dtype == DType::f32) return problem;
  if (problem.key.head_stride == 0 && problem.value.head_stride == 0) problem.key_heads = 1;
  return problem;
}

int64_t Staging::width(const at::Tensor& tensor) {
  return round_up<int64_t>(std::max<int64_t>(tensor.size(3), 1), kRowAlignment / tensor.element_size());
}

bool Staging::needs_copy(const at::Tensor& tensor) {
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  // The alignment is a power of two, so one test serves the address and every stride that matters.
  uintptr_t bytes = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  for (int dim = 0; dim < 3; ++dim) bytes |= sizes[dim] > 1 ? strides[dim] * tensor.element_size() : 0;
  return bytes % kRowAlignment != 0 || sizes[3] != width(tensor) || strides[3] != 1 ||
         (sizes[2] > 1 && strides[2] == 0);
}

at::Tensor Staging::buffer_for(const at::Tensor& tensor) const {
  const int64_t heads = tensor.size(1), rows = tensor.size(2), channels = width(tensor);
  return backend_.empty({tensor.size(0), heads, rows, channels},
                        {heads * rows * channels, rows * channels, channels, 1}, tensor.scalar_type());
}

// A dimension of size 1 may carry any stride, so it gets one that is known to be aligned.
RowView Staging::view(const at::Tensor& tensor, bool packed) {
  const auto stride = [&](int dim) { return tensor.size(dim) == 1 ? tensor.size(3) : tensor.stride(dim); };
  return {address(tensor), packed ? 0 : stride(0), stride(1), stride(2)};
}

const at::Tensor& Staging::readable(const at::Tensor& tensor) {
  if (!needs_copy(tensor)) return tensor;
  at::Tensor source = tensor;
  for (const int dim : {0, 1}) {
    if (source.stride(dim) == 0) source = source.narrow(dim, 0, 1);
  }
  const at::Tensor buffer = buffer_for(source);
  if (buffer.size(3) != source.size(3)) buffer.zero_();
  buffer.narrow(3, 0, source.size(3)).copy_(source);
  return inputs_.emplace_back(buffer.expand({tensor.size(0), tensor.size(1), -1, -1}));
}

RowView Staging::output(const at::Tensor& tensor, bool zeroed) {
  if (!tensor.defined()) return {};
  const at::Tensor& target =
      needs_copy(tensor) ? outputs_.emplace_back(Redirected{tensor, buffer_for(tensor)}).buffer : tensor;
  if (zeroed) target.zero_();
  return view(target, packed_);
}

ScoreView Staging::mask(const at::Tensor& tensor) {
  const ScoreView view = score_view(tensor);
  if (view.dtype != DType::bits || view.has_aligned_rows()) return view;
  return score_view(inputs_.emplace_back(tensor.clone(at::MemoryFormat::Contiguous)));
}

const int32_t* Staging::integers(const at::Tensor& tensor) {
  return tensor.defined() ? inputs_.emplace_back(tensor.contiguous()).const_data_ptr<int32_t>() : nullptr;
}

Varlen Staging::varlen(const Call& call, const Sizes& sizes) {
  if (!call.packed() && !call.paged()) return {};
  const bool has_bounds = call.packed() && (call.max_queries || (call.max_keys && !call.paged()));
  return {.query_starts = integers(call.query_starts),
          .key_starts = integers(call.key_starts),
          .key_counts = integers(call.key_counts),
          .query_rows = to_int(call.query.size(2)),
          .key_rows = to_int(call.paged() ? sizes.keys : call.key.size(2)),
          .unverified = call.unverified && has_bounds && !call.query.is_cpu()};
}

Pages Staging::pages(const Call& call) {
  const at::Tensor& table = call.block_table;
  if (!table.defined()) return {};
  const at::Tensor& dense = table.stride(1) == 1 ? table : inputs_.emplace_back(table.contiguous());
  return {.table = dense.const_data_ptr<int32_t>(),
          .batch_stride = dense.stride(0),
          .width = to_int(dense.size(1)),
          .count = to_int(call.key.size(0)),
          .size = to_int(call.key.size(2))};
}

KeyRanges Staging::ranges(const at::Tensor& tensor, int64_t queries) {
  if (!tensor.defined()) return {};
  const auto view_of = [](const at::Tensor& pairs) {
    return KeyRanges{static_cast<const Range*>(pairs.const_data_ptr()), broadcast_stride(pairs, -4) / 2};
  };
  const uintptr_t bytes = reinterpret_cast<uintptr_t>(address(tensor)) | broadcast_stride(tensor, -4) * sizeof(int32_t);
  const bool is_dense = tensor.stride(-1) == 1 && (queries == 1 || broadcast_stride(tensor, -2) == 2);
  if (is_dense && bytes % alignof(Range) == 0) return view_of(tensor);
  const at::Tensor pairs = with_rank(tensor, 4).expand({-1, 1, queries, 2});
  return view_of(inputs_.emplace_back(pairs.clone(at::MemoryFormat::Contiguous)));
}

HeadView Staging::per_head(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const at::Tensor& dense = inputs_.emplace_back(in_dtype(tensor, at::kFloat).contiguous());
  return {dense.const_data_ptr<float>(), to_int(broadcast_stride(dense, -2)), to_int(broadcast_stride(dense, -1))};
}

Problem Staging::problem(const Call& call, const Sizes& sizes, const Dropout& dropout) {
  const auto reach = [](const std::optional<c10::SymInt>& bound) {
    return static_cast<int>(std::min<int64_t>(bound ? bound->expect_int() : Band::kUnbounded, Band::kUnbounded));
  };
  const bool has_packed_keys = call.key_starts.defined();
  return {.dtype = kernel_dtype(call.query.scalar_type()),
          .batch = to_int(sizes.batch),
          .heads = to_int(sizes.heads),
          .key_heads = to_int(call.key.size(1)),
          .queries = to_int(std::min(sizes.queries, call.query.size(2))),
          .keys = to_int(has_packed_keys ? std::min(sizes.keys, call.key.size(2)) : sizes.keys),
          .head_dim = to_int(width(call.query)),
          .value_dim = to_int(width(call.value)),
          .score = call.score(per_head(call.alibi_slopes)),
          .query = input(call.query),
          .key = view(readable(call.key), has_packed_keys),
          .value = view(readable(call.value), has_packed_keys),
          .pages = pages(call),
          .varlen = varlen(call, sizes),
          .band = {reach(call.before), reach(call.after), call.bottom_right},
          .ranges = ranges(call.key_ranges, sizes.queries),
          .mask = mask(call.mask),
          .bias = score_view(call.bias),
          .sinks = per_head(call.sinks),
          .dropout = dropout,
          .batch_invariant = is_batch_invariant()};
}

void Staging::copy_outputs_back() const {
  for (const auto& [result, buffer] : outputs_) result.copy_(buffer.narrow(3, 0, result.size(3)));
}

}  // namespace sdpa_memeff::ops
