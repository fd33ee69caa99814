// One attention call in torch's terms, and the checks on it.
#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>
#include <optional>

#include "core/visibility.h"
#include "ops/arguments.h"
#include "ops/saved_mask.h"
#include "ops/watchers.h"

namespace sdpa_memeff::ops {

// The arguments of F.scaled_dot_product_attention. An absent mask is an undefined tensor.
struct UserCall {
  const at::Tensor& query;
  const at::Tensor& key;
  const at::Tensor& value;
  const at::Tensor& mask;
  double dropout_p;
  bool is_causal;
  std::optional<double> scale;
  bool enable_gqa;

  bool may_need_gradients() const {
    return needs_gradient(query) || needs_gradient(key) || needs_gradient(value) ||
           (mask.defined() && needs_gradient(mask));
  }
};

// What every op comes down to. Absent tensors are undefined.
struct Call {
  at::Tensor query;  // [batch, heads, queries, head_dim]; when packed, [1, heads, rows, head_dim].
  at::Tensor key;    // [batch, key_heads, keys, head_dim]
  at::Tensor value;  // [batch, key_heads, keys, value_dim]
  at::Tensor mask;   // Bool or bits. It and the bias each broadcast to [batch, heads, queries, keys].
  at::Tensor bias;
  at::Tensor query_starts;  // See Varlen.
  at::Tensor key_starts;
  at::Tensor key_counts;
  std::optional<int64_t> max_queries;  // Bounds on the packed lengths.
  std::optional<int64_t> max_keys;
  Band band;
  double dropout_p = 0;
  std::optional<double> scale;
  bool unverified = false;            // The bounds are the caller's word, and may be too small.
  float empty_logsumexp = -INFINITY;  // Of a row that sees no key.
  at::IntArrayRef out_strides;        // If empty, the output is dense with the heads inside the queries.

  bool packed() const { return query_starts.defined(); }
  bool has_unchecked_bounds() const { return unverified && packed() && !query.is_cpu(); }
};

inline bool is_mask_dtype(at::ScalarType dtype) { return dtype == at::kBool || dtype == kBitsDtype; }

// The call that PyTorch's efficient op stands for. Its one mask argument is our mask or our bias, by its dtype.
inline Call efficient_call(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           const at::Tensor& mask, double dropout_p, bool is_causal, std::optional<double> scale) {
  Call call{.query = query, .key = key, .value = value, .dropout_p = dropout_p, .scale = scale, .empty_logsumexp = 0};
  if (mask.defined()) (is_mask_dtype(mask.scalar_type()) ? call.mask : call.bias) = mask;
  if (is_causal) call.band.after = 0;
  return call;
}

// When packed, `batch` counts sequences and the lengths are the bounds.
struct Sizes {
  int64_t batch;
  int64_t heads;
  int64_t queries;
  int64_t keys;

  bool has_scores() const { return batch > 0 && heads > 0 && queries > 0 && keys > 0; }
};

// Throws unless the call is well formed. Returns the output's sizes without its last two. Sizes may be symbolic.
at::SymDimVector check_user_call(const UserCall& call);

// Throws unless the call is well formed and within the kernels' limits.
Sizes check_call(const Call& call);

// Throws if a real tensor's storage ends before its last element, as after FSDP has freed it. It may be undefined.
void check_storage(const char* name, const at::Tensor& tensor);
// The same for a tensor that may be fake or wrapped, which passes.
void check_storage_if_plain(const char* name, const at::Tensor& tensor);

// Throws unless the tensor is on the query's device.
void check_device(const char* name, const at::Tensor& tensor, const at::Tensor& query);

// Throws if `bound` is negative. No bound reaches every key.
int band_reach(const char* name, std::optional<int64_t> bound);

inline const at::Tensor& or_undefined(const std::optional<at::Tensor>& tensor) {
  static const at::Tensor undefined;
  return tensor ? *tensor : undefined;
}

inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

inline at::Tensor with_rank(at::Tensor tensor, int64_t rank) {
  while (tensor.dim() < rank) tensor = tensor.unsqueeze(0);
  return tensor;
}

// Equality that decides a layout. A size that depends on data counts as different, which is always the general case.
inline bool same(const c10::SymInt& a, const c10::SymInt& b) { return TORCH_GUARD_OR_FALSE(a.sym_eq(b)); }

// Equality that adds no guard: symbolic sizes count as equal only if they are so at every value.
inline bool surely_same(const c10::SymInt& a, const c10::SymInt& b) {
  if (!a.is_heap_allocated() && !b.is_heap_allocated()) return a.as_int_unchecked() == b.as_int_unchecked();
  return TORCH_STATICALLY_KNOWN_TRUE(a.sym_eq(b));
}

// The size of dimension `dim` < 0, or 1 where broadcasting would add it.
inline c10::SymInt broadcast_size(const at::Tensor& tensor, int64_t dim) {
  return -dim <= tensor.dim() ? tensor.sym_size(dim) : 1;
}

}  // namespace sdpa_memeff::ops
