// The mask rule: align at the unexpanded size, warn once, and broadcast by expanding only.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/backend.h"

namespace sdpa_memeff::ops {

// Narrows each dimension that the caller expanded back to 1, unless that would change a derivative.
at::Tensor unexpanded(const at::Tensor& mask);

// Whether align() would copy the mask.
bool needs_padding(const at::Tensor& mask);

// Takes up to four dimensions. Returns the same values with aligned rows, at the unexpanded size if it has to copy.
at::Tensor align(const at::Tensor& mask);

// A copy with aligned rows, made by ATen's own ops for whoever is watching them.
at::Tensor pad_and_slice(const at::Tensor& mask);

// Whether PyTorch's efficient backend would copy the mask. It minds the strides of dimensions of size 1 too.
bool stock_would_pad(const at::Tensor& mask);

// Aligned, and of the same shape. For a plain mask that has no derivative.
at::Tensor copy_of_constant(const at::Tensor& mask);

// What the shim passes to the efficient op for a mask. All three are 4-D. `trains` says that autograd will save it.
at::Tensor prepare_mask(const at::Tensor& mask, const at::Tensor& query, const at::Tensor& key, bool trains);

// Uninitialised and shaped like `like`, with each row starting at a multiple of so many elements.
at::Tensor empty_with_padded_rows(const Backend& backend, const at::Tensor& like, int64_t multiple);
at::Tensor empty_aligned_like(const Backend& backend, const at::Tensor& mask);

}  // namespace sdpa_memeff::ops
