#include "ops/saved_mask.h"

#include <c10/util/strides.h>
#include <torch/library.h>

#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/masks.h"
#include "ops/python_hooks.h"
#include "ops/staging.h"
#include "ops/stock.h"

namespace sdpa_memeff::ops {
namespace {

bool is_packable(const at::Tensor& mask) {
  return mask.scalar_type() == at::kBool && mask.dim() >= 1 && mask.dim() <= 4 && mask.numel() > 0 &&
         std::ranges::max(mask.sizes()) <= kMaxLength && find_device(mask.device());
}

at::Tensor pack_mask(const at::Tensor& mask) {
  TORCH_CHECK(mask.scalar_type() == at::kBool && mask.dim() > 0,
              "sdpa_memeff: expected a bool mask of at least 1 dimension, but it is ", mask.scalar_type(), " of shape ",
              mask.sizes());
  check_storage("mask", mask);
  const OnDevice backend(mask.device());
  at::DimVector shape(mask.sizes());
  shape.back() = bit_words(shape.back());
  at::Tensor bits = backend->empty(shape, c10::contiguous_strides(shape), kBitsDtype);
  if (mask.numel() == 0) return bits;
  const at::Tensor from = mask.dim() > 4 ? mask.flatten(0, -4) : mask;
  TORCH_CHECK(is_packable(from), "sdpa_memeff: a mask's sizes are limited to ", kMaxLength, ", but they are ",
              from.sizes());
  const auto size = [&](int dim) { return -dim <= from.dim() ? static_cast<int>(from.size(dim)) : 1; };
  backend->pack_mask(score_view(from), static_cast<uint32_t*>(bits.mutable_data_ptr()), size(-4), size(-3), size(-2),
                     size(-1));
  return bits;
}

// A mode gets bits too, because a checkpoint must save the same tensors whether or not one watches its recomputation.
at::Tensor pack_visibly(const at::Tensor& mask) {
  static const auto op = find_op("sdpa_memeff::pack_mask").typed<decltype(pack_mask)>();
  return under_mode() ? op.call(mask) : pack_mask(mask);
}

at::Tensor own_copy(const at::Tensor& mask, const Arguments& arguments, bool may_pack) {
  if (is_tracing()) return pad_and_slice(with_rank(mask, 1));  // A compiler would drop a clone.
  const at::Tensor& key = arguments.tensor("key");
  // Bits do not tell how many keys they stand for, so a mask of another width stays bool, for the op to judge.
  const bool packs = may_pack && is_concrete(mask) && !arguments.any_tensor(std::not_fn(is_plain)) &&
                     is_packable(mask) && key.dim() == 4 && mask.size(-1) == key.size(2);
  return packs ? pack_visibly(mask) : mask.clone();
}

// The plain tensor behind torch.func's wrappers. Undefined if anyone maps it or wants a derivative.
at::Tensor as_constant(const at::Tensor& mask) {
  if (mask.requires_grad() || has_tangent(mask)) return kUndefined;
  if (mask.key_set().has(c10::DispatchKey::FuncTorchGradWrapper)) return as_constant(unwrapped(mask));
  return is_plain(mask) ? mask : kUndefined;
}

}  // namespace

void take_over_mask(c10::IValue& argument, const Arguments& arguments, bool may_pack) {
  const at::Tensor mask = argument.toTensor();
  check_storage_if_plain("mask", mask);
  const at::Tensor small = unexpanded(mask), copy = own_copy(small, arguments, may_pack);
  if (small.is_same(mask)) {
    argument = copy;
    return;
  }
  at::SymDimVector shape(mask.sym_sizes());
  if (copy.scalar_type() == kBitsDtype) shape.back() = copy.size(-1);
  argument = copy.expand_symint(shape);
}

at::Tensor savable_mask(const UserCall& call) {
  // A mapped tensor does not show that it needs a gradient.
  const bool may_be_saved = call.may_need_gradients() || (under_transform() && at::GradMode::is_enabled());
  const at::Tensor mask = may_be_saved && !is_tracing() ? as_constant(call.mask) : kUndefined;
  if (!mask.defined() || needs_padding(mask)) return call.mask;
  const bool is_exposed = mask.is_inference() || stock_would_pad(mask) || stock_would_use_math(call);
  return is_exposed ? copy_of_constant(mask) : call.mask;
}

TORCH_LIBRARY_FRAGMENT(sdpa_memeff, library) {
  library.def("pack_mask(Tensor mask) -> Tensor");
  for (const c10::DispatchKey key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library.impl("pack_mask", torch::dispatch(key, TORCH_FN(pack_mask)));
  }
}

}  // namespace sdpa_memeff::ops
