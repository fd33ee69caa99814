// Who can see the ops that we call: dispatch modes, tracers, torch.func and tensor subclasses.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>

namespace sdpa_memeff::ops {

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
