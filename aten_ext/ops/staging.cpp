#include "ops/staging.h"

#include <algorithm>

namespace sdpa_memeff::ops {
namespace {

// The views serve inputs too. Asking for a mutable pointer would copy a copy-on-write tensor.
void* address(const at::Tensor& tensor) { return const_cast<void*>(tensor.const_data_ptr()); }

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
  const auto stride = [&](int64_t dim) {
    return -dim > scores.dim() || scores.size(dim) == 1 ? 0 : scores.stride(dim);
  };
  return {address(scores), kernel_dtype(scores.scalar_type()), stride(-4), stride(-3), stride(-2), stride(-1)};
}

StatView stat_view(const at::Tensor& stats) {
  return stats.defined() ? StatView{static_cast<float*>(address(stats)), stats.size(2)} : StatView{};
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
RowView Staging::view(const at::Tensor& tensor) const {
  const auto stride = [&](int dim) { return tensor.size(dim) == 1 ? tensor.size(3) : tensor.stride(dim); };
  return {address(tensor), packed_ ? 0 : stride(0), stride(1), stride(2)};
}

RowView Staging::input(const at::Tensor& tensor) {
  if (!needs_copy(tensor)) return view(tensor);
  at::Tensor source = tensor;
  for (const int dim : {0, 1}) {
    if (source.stride(dim) == 0) source = source.narrow(dim, 0, 1);
  }
  const at::Tensor buffer = buffer_for(source);
  if (buffer.size(3) != source.size(3)) buffer.zero_();
  buffer.narrow(3, 0, source.size(3)).copy_(source);
  return view(inputs_.emplace_back(buffer.expand({tensor.size(0), tensor.size(1), -1, -1})));
}

RowView Staging::output(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const at::Tensor& target =
      needs_copy(tensor) ? outputs_.emplace_back(Redirected{tensor, buffer_for(tensor)}).buffer : tensor;
  if (packed_) target.zero_();
  return view(target);
}

ScoreView Staging::mask(const at::Tensor& tensor) {
  const ScoreView view = score_view(tensor);
  if (view.dtype != DType::bits || view.has_aligned_rows()) return view;
  return score_view(inputs_.emplace_back(tensor.clone(at::MemoryFormat::Contiguous)));
}

const int32_t* Staging::integers(const at::Tensor& tensor) {
  return tensor.defined() ? inputs_.emplace_back(tensor.contiguous()).const_data_ptr<int32_t>() : nullptr;
}

Problem Staging::problem(const Call& call, const Sizes& sizes, const Dropout& dropout) {
  const auto narrow = [](int64_t size) { return static_cast<int>(size); };
  const auto reach = [](const std::optional<c10::SymInt>& bound) {
    return static_cast<int>(std::min<int64_t>(bound ? bound->expect_int() : Band::kUnbounded, Band::kUnbounded));
  };
  const int64_t query_rows = call.query.size(2), key_rows = call.key.size(2);
  return {.dtype = kernel_dtype(call.query.scalar_type()),
          .batch = narrow(sizes.batch),
          .heads = narrow(sizes.heads),
          .key_heads = narrow(call.key.size(1)),
          .queries = narrow(std::min(sizes.queries, query_rows)),
          .keys = narrow(std::min(sizes.keys, key_rows)),
          .head_dim = narrow(width(call.query)),
          .value_dim = narrow(width(call.value)),
          .score = call.score(),
          .query = input(call.query),
          .key = input(call.key),
          .value = input(call.value),
          .varlen = !call.packed() ? Varlen{}
                                   : Varlen{.query_starts = integers(call.query_starts),
                                            .key_starts = integers(call.key_starts),
                                            .key_counts = integers(call.key_counts),
                                            .query_rows = narrow(query_rows),
                                            .key_rows = narrow(key_rows),
                                            .unverified = call.unverified && !call.query.is_cpu()},
          .band = {reach(call.before), reach(call.after), call.bottom_right},
          .mask = mask(call.mask),
          .bias = score_view(call.bias),
          .dropout = dropout};
}

void Staging::copy_outputs_back() const {
  for (const auto& [result, buffer] : outputs_) result.copy_(buffer.narrow(3, 0, result.size(3)));
}

}  // namespace sdpa_memeff::ops
