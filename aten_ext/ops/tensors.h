// Small questions about a tensor, which may be absent, symbolic, or watched by a mode or a transform.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>

#include <optional>

namespace sdpa_memeff::ops {

inline const at::Tensor kUndefined;

inline const at::Tensor& or_undefined(const std::optional<at::Tensor>& tensor) { return tensor ? *tensor : kUndefined; }

inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

// Without a trip through the dispatcher if it has that dtype already.
inline at::Tensor in_dtype(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

inline bool has_tangent(const at::Tensor& tensor) { return tensor._fw_grad(/*level=*/0).defined(); }
inline bool needs_gradient(const at::Tensor& tensor) { return tensor.requires_grad() && at::GradMode::is_enabled(); }

// --- Sizes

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

inline at::Tensor with_rank(at::Tensor tensor, int64_t rank) {
  while (tensor.dim() < rank) tensor = tensor.unsqueeze(0);
  return tensor;
}

inline at::DimVector inverse_of(const at::DimVector& permutation) {
  at::DimVector inverse(permutation.size());
  for (int64_t place = 0; place < std::ssize(permutation); ++place) inverse[permutation[place]] = place;
  return inverse;
}

// --- Who can see the ops that we call

// Inside vmap, grad and the like, a tensor does not show which derivatives the outer transforms will want.
inline bool under_transform() {
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  return included.has(c10::DispatchKey::FuncTorchDynamicLayerFrontMode) ||
         included.has(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
}

inline bool under_mode() { return c10::impl::dispatch_mode_enabled(); }

// Under one of the modes with which PyTorch compiles and exports.
inline bool is_tracing() {
  using enum c10::impl::TorchDispatchModeKey;
  using Modes = c10::impl::TorchDispatchModeTLS;
  return under_mode() && (Modes::get_mode(FAKE) || Modes::get_mode(PROXY) || Modes::get_mode(FUNCTIONAL));
}

// Neither a subclass, nor a wrapper, nor on meta.
inline bool is_plain(const at::Tensor& tensor) { return (tensor.key_set() & at::kTensorSubclassLike).empty(); }

// Whether ops on the tensor run on its real data, and go into no graph. A user's mode may still be looking on.
inline bool is_concrete(const at::Tensor& tensor) { return is_plain(tensor) && !under_transform() && !is_tracing(); }

}  // namespace sdpa_memeff::ops
