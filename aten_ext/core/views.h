// Tensors as the kernels see them: a pointer and strides, counted in elements. A null pointer means "absent".
#pragma once

#include "core/host_device.h"

namespace sdpa_memeff {

// An element of `bits` is a 32-bit word of a mask: key k is bit k % 32 of word k / 32. Such a mask has aligned rows,
// which are filled up with zeros.
enum class DType : int32_t { f16, bf16, f32, boolean, bits };

SDPA_HOST_DEVICE constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::boolean:
      return 1;
    case DType::f16:
    case DType::bf16:
      return 2;
    case DType::f32:
    case DType::bits:
      return 4;
  }
  return 0;
}

// Calls function.template operator()<dtype>(), which turns a run-time floating-point dtype into a template argument.
template <class Function>
void with_dtype(DType dtype, Function function) {
  switch (dtype) {
    case DType::f16:
      return function.template operator()<DType::f16>();
    case DType::bf16:
      return function.template operator()<DType::bf16>();
    case DType::f32:
      return function.template operator()<DType::f32>();
    case DType::boolean:
    case DType::bits:
      break;
  }
  __builtin_trap();  // The caller has checked the dtypes.
}

// The words in a row of a mask of bits.
template <class Int>
SDPA_HOST_DEVICE constexpr Int bit_words(Int keys) {
  return 4 * ceil_div<Int>(keys, 128);
}

// What the CUDA kernels need of a RowView's address, strides and channels, in bytes.
inline constexpr int kRowAlignment = 16;

// [batch, head, row, channel] with dense channels: Q, K, V, the output, and their gradients.
struct RowView {
  void* data = nullptr;
  int64_t batch_stride = 0;  // For packed sequences, zero.
  int64_t head_stride = 0;
  int64_t row_stride = 0;

  template <class T>
  SDPA_HOST_DEVICE T* row(int64_t batch, int64_t head, int64_t row) const {
    return static_cast<T*>(data) + batch * batch_stride + head * head_stride + row * row_stride;
  }
  SDPA_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
};

// [batch, head, query, key]: a mask, a bias, or a bias's gradient. A broadcast or size-1 dimension has stride 0.
struct ScoreView {
  void* data = nullptr;
  DType dtype = DType::boolean;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  int64_t query_stride = 0;
  int64_t key_stride = 0;

  SDPA_HOST_DEVICE int64_t offset(int64_t batch, int64_t head, int64_t query, int64_t key) const {
    return batch * batch_stride + head * head_stride + query * query_stride + key * key_stride;
  }
  SDPA_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  // Keys are dense and every row starts on 16 bytes, as vector loads and TMA need.
  SDPA_HOST_DEVICE bool has_aligned_rows() const {
    const int64_t strides = (batch_stride | head_stride | query_stride) * size_of(dtype);
    return key_stride == 1 && (strides | reinterpret_cast<intptr_t>(data)) % 16 == 0;
  }
};

// [batch, head] in fp32: ALiBi's slopes, or the sinks. A broadcast dimension has stride 0.
struct HeadView {
  const float* data = nullptr;
  int batch_stride = 0;
  int head_stride = 0;

  SDPA_HOST_DEVICE float at(int batch, int head) const { return data[batch * batch_stride + head * head_stride]; }
  SDPA_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
};

// An fp32 number for each query, such as its logsumexp.
struct StatView {
  float* data = nullptr;
  int64_t batch_stride = 0;
  int length = 0;      // Of a head's numbers, padding included.
  int start_mask = 0;  // The bits of a packed sequence's first row that count towards its place.

  // Contiguous [batch, heads, length].
  static StatView dense(float* data, int heads, int length) { return {data, int64_t{heads} * length, length, 0}; }
  // Contiguous [heads, length]: packed sequences lie end to end, like their rows of Q.
  static StatView packed(float* data, int length) { return {data, 0, length, ~0}; }

  SDPA_HOST_DEVICE bool is_packed() const { return start_mask != 0; }
  SDPA_HOST_DEVICE int64_t offset(int batch, int head, int query_start) const {
    return batch * batch_stride + int64_t{head} * length + (query_start & start_mask);
  }
  // The numbers of one head of a Sequence, which has this query_start.
  SDPA_HOST_DEVICE float* row(int batch, int head, int query_start) const {
    return data + offset(batch, head, query_start);
  }
  SDPA_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
};

}  // namespace sdpa_memeff
