#include <algorithm>
#include <limits>

#include "ops/backend.h"
#include "ops/call.h"
#include "ops/packing.h"

namespace sdpa_memeff::ops {
namespace {

constexpr int64_t kMaxBatchHeads = std::numeric_limits<int32_t>::max();

void check_operands(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, double dropout_p) {
  for (const auto& [name, tensor] : {std::pair{"query", &query}, {"key", &key}, {"value", &value}}) {
    TORCH_CHECK(tensor->dim() >= 2, "sdpa_memeff: expected ", name, " to have at least 2 dimensions, but its shape is ",
                tensor->sym_sizes());
    TORCH_CHECK(tensor->scalar_type() == query.scalar_type(), "sdpa_memeff: expected ", name,
                " to have query's dtype, ", query.scalar_type(), ", but it has ", tensor->scalar_type());
    check_device(name, *tensor, query);
  }
  TORCH_SYM_CHECK(key.sym_size(-1).sym_eq(query.sym_size(-1)), "sdpa_memeff: expected key to have query's head dim, ",
                  query.sym_size(-1), ", but its shape is ", key.sym_sizes());
  TORCH_SYM_CHECK(value.sym_size(-2).sym_eq(key.sym_size(-2)), "sdpa_memeff: expected value to have key's length, ",
                  key.sym_size(-2), ", but its shape is ", value.sym_sizes());
  TORCH_CHECK(dropout_p >= 0 && dropout_p <= 1, "sdpa_memeff: expected dropout_p between 0 and 1, but it is ",
              dropout_p);
}

bool is_bias_dtype(const at::Tensor& bias, const at::Tensor& query) {
  return bias.scalar_type() == query.scalar_type() || bias.scalar_type() == at::kFloat;
}

void check_fits_scores(const char* name, c10::SymIntArrayRef shape, c10::SymIntArrayRef scores) {
  bool fits = shape.size() <= scores.size();
  for (size_t back = 1; fits && back <= shape.size(); ++back) {
    const c10::SymInt& size = shape[shape.size() - back];
    fits = same(size, 1) || size.sym_eq(scores[scores.size() - back]).expect_true(__FILE__, __LINE__);
  }
  TORCH_CHECK(fits, "sdpa_memeff: expected ", name, " to broadcast to the scores' shape, ", scores,
              ", but its shape is ", shape);
}

void check_mask(const Call& call, c10::SymIntArrayRef scores) {
  const at::Tensor& mask = call.mask;
  TORCH_CHECK(is_mask_dtype(mask.scalar_type()), "sdpa_memeff: expected mask to be bool, but it is ",
              mask.scalar_type());
  check_device("mask", mask, call.query);
  if (mask.scalar_type() == at::kBool) return check_fits_scores("mask", mask.sym_sizes(), scores);
  TORCH_CHECK(!call.packed() && mask.dim() > 0 && mask.size(-1) == bit_words(call.key.size(2)),
              "sdpa_memeff: expected mask to be bool, or the bits that the forward pass saved");
  at::SymDimVector shape(mask.sym_sizes());
  shape.back() = scores.back();
  check_fits_scores("mask", shape, scores);
}

bool divides(const c10::SymInt& key_heads, const c10::SymInt& heads) {
  return same(key_heads, heads) || (!same(key_heads, 0) && same(heads % key_heads, 0));
}

void check_limits(const Call& call, const Sizes& sizes) {
  const int64_t longest = std::max({sizes.queries, sizes.keys, call.query.size(2), call.key.size(2)});
  TORCH_CHECK(longest <= kMaxLength, "sdpa_memeff: sequence lengths are limited to ", kMaxLength, ", but one is ",
              longest);
  const int64_t widest = std::max(call.query.size(3), call.value.size(3));
  TORCH_CHECK(widest <= kMaxLength, "sdpa_memeff: head dims are limited to ", kMaxLength, ", but one is ", widest);
  TORCH_CHECK(sizes.heads == 0 || sizes.batch <= kMaxBatchHeads / sizes.heads,
              "sdpa_memeff: batch times heads is limited to ", kMaxBatchHeads, ", but it is ", sizes.batch, " x ",
              sizes.heads);
}

}  // namespace

void check_device(const char* name, const at::Tensor& tensor, const at::Tensor& query) {
  TORCH_CHECK(tensor.device() == query.device(), "sdpa_memeff: expected ", name, " on query's device, ", query.device(),
              ", but it is on ", tensor.device());
}

void check_storage(const char* name, const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.numel() == 0) return;
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  int64_t last = tensor.storage_offset();
  for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  const size_t needed = (last + 1) * tensor.itemsize(), held = storage && storage.data() ? storage.nbytes() : 0;
  TORCH_CHECK(held >= needed, "sdpa_memeff: expected ", name, " to have ", needed, " bytes of storage, but it has ",
              held, ". Has it been freed or resized?");
}

void check_storage_if_plain(const char* name, const at::Tensor& tensor) {
  if (tensor.defined() && is_plain(tensor) && !tensor._is_zerotensor()) check_storage(name, tensor);
}

at::SymDimVector check_user_call(const UserCall& call) {
  for (const auto& [name, tensor] :
       {std::pair{"query", &call.query}, {"key", &call.key}, {"value", &call.value}, {"attn_mask", &call.mask}}) {
    check_storage_if_plain(name, *tensor);
  }
  check_operands(call.query, call.key, call.value, call.dropout_p);
  const int64_t dims = std::max({call.query.dim(), call.key.dim(), call.value.dim()});
  at::SymDimVector shape;
  for (int64_t dim = -dims; dim < -2; ++dim) shape.push_back(broadcast_size(call.query, dim));

  for (const auto& [name, tensor] : {std::pair{"key", &call.key}, {"value", &call.value}}) {
    if (call.enable_gqa) {
      TORCH_CHECK(call.query.dim() >= 3 && tensor->dim() >= 3 && divides(tensor->sym_size(-3), shape.back()),
                  "sdpa_memeff: with enable_gqa, expected ", name, "'s number of heads to divide query's, but their ",
                  "shapes are ", tensor->sym_sizes(), " and ", call.query.sym_sizes());
    }
    for (int64_t dim = -dims; dim < (call.enable_gqa ? -3 : -2); ++dim) {
      const c10::SymInt size = broadcast_size(*tensor, dim);
      c10::SymInt& common = shape[dims + dim];
      if (same(common, 1)) common = size;
      TORCH_CHECK(same(size, 1) || size.sym_eq(common).expect_true(__FILE__, __LINE__), "sdpa_memeff: expected ", name,
                  "'s leading dimensions to broadcast with ", c10::SymIntArrayRef(shape), ", but its shape is ",
                  tensor->sym_sizes(), dim == -3 ? ". For grouped heads, pass enable_gqa=True" : "");
    }
  }

  if (call.mask.defined()) {
    TORCH_CHECK(call.mask.scalar_type() == at::kBool || is_bias_dtype(call.mask, call.query),
                "sdpa_memeff: expected attn_mask to be bool, float32 or of query's dtype, ", call.query.scalar_type(),
                ", but it is ", call.mask.scalar_type());
    if (call.mask.dim() > 0 || !call.mask.is_cpu()) check_device("attn_mask", call.mask, call.query);
    at::SymDimVector scores = shape;
    scores.append({call.query.sym_size(-2), call.key.sym_size(-2)});
    check_fits_scores("attn_mask", call.mask.sym_sizes(), scores);
  }
  return shape;
}

Sizes check_call(const Call& call) {
  const at::Tensor &query = call.query, &key = call.key, &value = call.value;
  TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && value.dim() == 4,
              "sdpa_memeff: expected query, key and value to have 4 dimensions, but their shapes are ", query.sizes(),
              ", ", key.sizes(), " and ", value.sizes());
  check_operands(query, key, value, call.dropout_p);
  TORCH_CHECK(is_supported_dtype(query.scalar_type()),
              "sdpa_memeff: expected query to be float32, float16 or bfloat16, but it is ", query.scalar_type());
  TORCH_CHECK(key.size(0) == query.size(0) && value.size(0) == query.size(0),
              "sdpa_memeff: expected key and value to have query's batch size, ", query.size(0), ", but they have ",
              key.size(0), " and ", value.size(0));
  TORCH_CHECK(key.size(1) == value.size(1) && divides(key.size(1), query.size(1)),
              "sdpa_memeff: expected key and value to have one number of heads that divides query's, ", query.size(1),
              ", but they have ", key.size(1), " and ", value.size(1));
  TORCH_CHECK(call.key_starts.defined() == call.packed() && (call.packed() || !call.key_counts.defined()),
              "sdpa_memeff: packed sequences need both the query offsets (cu_seqlens_q) and the key offsets "
              "(cu_seqlens_k)");

  for (const auto& [name, tensor] :
       {std::pair{"query", &query}, {"key", &key}, {"value", &value}, {"mask", &call.mask}, {"bias", &call.bias}}) {
    check_storage(name, *tensor);
  }

  const Sizes sizes =
      call.packed() ? check_packing(call) : Sizes{query.size(0), query.size(1), query.size(2), key.size(2)};
  check_limits(call, sizes);
  const c10::SymInt scores[] = {sizes.batch, sizes.heads, sizes.queries, sizes.keys};
  if (call.mask.defined()) check_mask(call, scores);
  if (call.bias.defined()) {
    TORCH_CHECK(is_bias_dtype(call.bias, query), "sdpa_memeff: expected bias to be float32 or of query's dtype, ",
                query.scalar_type(), ", but it is ", call.bias.scalar_type());
    check_device("bias", call.bias, query);
    check_fits_scores("bias", call.bias.sym_sizes(), scores);
  }
  return sizes;
}

int band_reach(const char* name, std::optional<int64_t> bound) {
  TORCH_CHECK(bound.value_or(0) >= 0, "sdpa_memeff: expected ", name, " to be at least 0, but it is ", *bound);
  return static_cast<int>(std::min<int64_t>(bound.value_or(Band::kUnbounded), Band::kUnbounded));
}

}  // namespace sdpa_memeff::ops
