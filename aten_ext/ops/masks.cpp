#include "ops/masks.h"

#include <ATen/ops/constant_pad_nd.h>
#include <c10/util/strides.h>
#include <torch/csrc/autograd/custom_function.h>

#include <atomic>

#include "ops/python_hooks.h"

namespace sdpa_memeff::ops {
namespace {

constexpr int64_t kMaskStrideAlignment = 8;  // Elements: 16 bytes of a 16-bit mask, and what Inductor asks for.
constexpr uintptr_t kMaskStartAlignment = 16;

// Never adds a guard: a symbolic mask counts as aligned only if it is so at every size. The stride of a dimension of
// size 1 means nothing to the kernels, but Inductor tests it too.
bool has_aligned_strides(const at::Tensor& mask, bool eager) {
  for (int64_t dim = 0; dim < mask.dim() - 1; ++dim) {
    if (!(eager && mask.size(dim) == 1) && !surely_same(mask.sym_stride(dim) % kMaskStrideAlignment, 0)) return false;
  }
  return surely_same(mask.sym_stride(-1), 1);
}

// On the CPU, Inductor copies an expanded argument of the efficient op at its full size. On CUDA it does so only for
// one that is expanded along the keys.
bool is_compiling_for_cpu(const at::Tensor& mask) {
  return mask.is_cpu() && c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FUNCTIONAL);
}

at::Tensor aligned_copy(const at::Tensor& mask) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const OnDevice backend(mask.device());
  const at::Tensor copy = empty_aligned_like(*backend, mask);
  backend->copy_scores(with_rank(mask, 4), with_rank(copy, 4));
  return copy;
}

// Differentiating a pad and a slice would fill and copy two more tensors of the bias's size.
struct AlignedCopy : torch::autograd::Function<AlignedCopy> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(torch::autograd::AutogradContext*, const at::Tensor& mask) { return aligned_copy(mask); }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext*,
                                                 torch::autograd::variable_list gradients) {
    return gradients;
  }
};

// Always a copy.
at::Tensor with_aligned_rows(const at::Tensor& mask) {
  if (!is_concrete(mask) || under_mode() || mask.dim() > 4) return pad_and_slice(mask);
  for (const int64_t size : mask.sizes()) {
    TORCH_CHECK(size <= kMaxLength, "sdpa_memeff: the sizes of an unaligned mask are limited to ", kMaxLength,
                ", but its shape is ", mask.sizes());
  }
  // The kernels address memory, so they must not be handed a lazily negated tensor or one without storage.
  if (has_tangent(mask) || mask.is_neg() || mask._is_zerotensor()) return pad_and_slice(mask);
  return needs_gradient(mask) ? AlignedCopy::apply(mask) : aligned_copy(mask);
}

void warn_of_copy(const at::Tensor& mask) {
  static std::atomic<bool> warned = false;
  if (warned.exchange(true) && !c10::WarningUtils::get_warnAlways()) return;
  warn_in_python(
      c10::str("sdpa_memeff: an additive attention mask of shape ", mask.sizes(), " and strides ", mask.strides(),
               " is not aligned, so each call copies it at that size. An aligned mask starts on ", kMaskStartAlignment,
               " bytes, its last stride is 1, and its other strides are multiples of ", kMaskStrideAlignment,
               ". To avoid the copy, allocate the last dimension as ", round_up(mask.size(-1), kMaskStrideAlignment),
               " and pass mask[..., :", mask.size(-1), "], or use a bool mask. This warning is shown once."));
}

}  // namespace

at::Tensor unexpanded(const at::Tensor& mask) {
  const bool may_hide_derivative = under_transform() && !is_plain(mask);
  if (mask.is_floating_point() && (needs_gradient(mask) || has_tangent(mask) || may_hide_derivative)) return mask;
  at::Tensor narrowed = mask;
  for (int64_t dim = 0; dim < mask.dim(); ++dim) {
    if (TORCH_STATICALLY_KNOWN_TRUE(mask.sym_stride(dim).sym_eq(0)) &&
        TORCH_GUARD_OR_FALSE(mask.sym_size(dim).sym_gt(1))) {
      narrowed = narrowed.slice(dim, 0, 1);
    }
  }
  return narrowed;
}

// A mask that is constant along the keys has no rows to align. In eager mode the kernels read a bool mask at full
// speed as it is, but Inductor would copy any unaligned mask at its expanded size for the backward pass.
bool needs_padding(const at::Tensor& mask) {
  if (mask.dim() == 0 || same(mask.sym_size(-1), 1) || under_transform()) return false;
  if (!is_concrete(mask)) return !has_aligned_strides(mask, /*eager=*/false);
  if (mask.scalar_type() == at::kBool || mask.numel() == 0 || mask.stride(-1) == 0) return false;
  return !has_aligned_strides(mask, /*eager=*/true) ||
         reinterpret_cast<uintptr_t>(mask.const_data_ptr()) % kMaskStartAlignment != 0;
}

// It adds at least one key, or a dynamic graph would have to tell the lengths that need padding from those that do not.
at::Tensor pad_and_slice(const at::Tensor& mask) {
  const c10::SymInt keys = mask.sym_size(-1);
  // This is 8 - keys % 8. With a subtraction in it, a tracer cannot tell that sizes are positive, and guards on them.
  const c10::SymInt padding = (keys + 1) * (kMaskStrideAlignment - 1) % kMaskStrideAlignment + 1;
  const at::Tensor padded = at::constant_pad_nd_symint(mask, {0, padding}, 0);
  // Padding keeps a heads-innermost layout, which it takes for channels-last.
  return padded.contiguous().slice_symint(-1, 0, keys);
}

at::Tensor align(const at::Tensor& mask) {
  if (!needs_padding(mask)) return mask;
  const at::Tensor small = unexpanded(mask), copy = with_aligned_rows(small);
  if (is_concrete(small) && !under_mode()) warn_of_copy(small);
  return copy;
}

bool stock_would_pad(const at::Tensor& mask) { return mask.dim() > 0 && !has_aligned_strides(mask, /*eager=*/false); }

at::Tensor copy_of_constant(const at::Tensor& mask) {
  const at::Tensor small = unexpanded(mask);
  return (small.numel() <= 1 || small.size(-1) == 1 ? small.clone() : with_aligned_rows(small)).expand_as(mask);
}

at::Tensor prepare_mask(const at::Tensor& mask, const at::Tensor& query, const at::Tensor& key, bool trains) {
  const c10::SymInt scores[] = {query.sym_size(0), query.sym_size(1), query.sym_size(2), key.sym_size(2)};
  // DTensor can only shard a mask of full size, and would gather it to pad it.
  if (is_dtensor(query)) return mask.expand_symint(scores);
  // Our op broadcasts for itself, so eager calls save the time of a view.
  if (is_concrete(mask)) return align(mask);
  const bool will_be_copied = trains && mask.scalar_type() == at::kBool && is_tracing();  // See take_over_mask().
  const at::Tensor aligned = will_be_copied ? unexpanded(mask) : align(unexpanded(mask));
  // A bias that keeps its size-1 dimensions gets its gradient summed over them in the kernel.
  if (needs_gradient(aligned) || under_transform()) return aligned;
  const bool inductor_would_expand = is_compiling_for_cpu(aligned) || same(aligned.sym_size(-1), 1);
  return inductor_would_expand ? aligned : aligned.expand_symint(scores);
}

at::Tensor empty_with_padded_rows(const Backend& backend, const at::Tensor& like, int64_t multiple) {
  at::DimVector padded(like.sizes());
  if (!padded.empty()) padded.back() = round_up(padded.back(), multiple);
  const at::DimVector strides = c10::contiguous_strides(padded);
  // Narrowed in place: the last row owns its padding like the others, and the result is not a view.
  const at::Tensor rows = backend.empty(padded, strides, like.scalar_type());
  rows.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), strides);
  return rows;
}

at::Tensor empty_aligned_like(const Backend& backend, const at::Tensor& mask) {
  return empty_with_padded_rows(backend, mask, kMaskStrideAlignment);
}

}  // namespace sdpa_memeff::ops
