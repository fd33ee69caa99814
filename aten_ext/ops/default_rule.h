// The only rules in the routing that come from measurements. They apply under PyTorch's default flags, to a CUDA call
// that is well formed but of any rank.
#pragma once

#include <ATen/TensorSubclassLikeUtils.h>

#include <algorithm>

#include "ops/call.h"

namespace sdpa_memeff::ops {

// A symbolic length never is, because comparing one would add a guard to a compiled graph.
inline bool is_known_within(const c10::SymInt& length, int64_t lowest, int64_t highest) {
  const std::optional<int64_t> known = length.maybe_as_int();
  return known && lowest <= *known && *known <= highest;
}

inline bool is_wider_than(const UserCall& call, int64_t channels) {
  return call.query.sym_size(-1) > channels || call.value.sym_size(-1) > channels;
}

// Whether we take the call even if flash or cuDNN would accept it.
inline bool beats_flash_and_cudnn(const UserCall& call, int compute_capability) {
  if (call.mask.defined() || call.query.scalar_type() == at::kFloat) return true;
  // The portable kernels are no match for flash attention on its own ground.
  if (compute_capability != 90) return false;
  // Past these widths a backward block holds half as many keys, so it adds to dQ twice as often.
  if (call.may_need_gradients()) return call.query.sym_size(-1) <= 192 && call.value.sym_size(-1) <= 128;
  // Wide heads with few tiles of keys are bound by memory, of which cuDNN gets a little more.
  if (is_known_within(call.query.sym_size(-2), 0, 64)) return true;
  const c10::SymInt keys = call.key.sym_size(-2);
  return !(is_known_within(keys, 65, 128) && is_wider_than(call, 80)) &&
         !(is_known_within(keys, 65, 768) && is_wider_than(call, 128));
}

// Of concrete tensors.
inline double count_scores(const UserCall& call) {
  return 1. * call.query.numel() / std::max<int64_t>(call.query.size(-1), 1) * call.key.size(-2);
}

// Whether PyTorch's own efficient kernel may run a call for us. It gets the gradients of a row of finfo.min wrong,
// its indices overflow, our derivatives could not follow its dropout, and a traced graph would come back to us.
inline bool is_safe_with_stock_efficient(const UserCall& call) {
  if (call.dropout_p > 0 || (call.mask.defined() && call.mask.scalar_type() != at::kBool)) return false;
  if (at::areAnyTensorSubclassLike({call.query, call.key, call.value})) return false;
  const auto is_small = [](const at::Tensor& t) {
    return std::ranges::max(t.sizes()) <= 1 << 15 && t.numel() < 1 << 30;
  };
  return is_small(call.query) && is_small(call.key) && is_small(call.value) &&
         (!call.mask.defined() || count_scores(call) < 1 << 30);
}

// Whether it should.
inline bool loses_to_stock_efficient(const UserCall& call) {
  if (call.query.scalar_type() != at::kFloat || !is_safe_with_stock_efficient(call)) return false;
  if (call.query.numel() + call.key.numel() < 1 << 21) return false;  // Such a call is mostly launches.
  const int64_t queries = call.query.size(-2), longest = std::max(queries, call.key.size(-2));
  // Few queries leave most of a portable block idle, and past 256 channels it finds the scores more than once.
  if (!call.may_need_gradients()) return is_wider_than(call, 256) && queries <= 64;
  // The passes that cut the inputs into pieces take longer than short sequences give back.
  return is_wider_than(call, 128) && (longest <= 128 || is_wider_than(call, 4 * longest - 1));
}

}  // namespace sdpa_memeff::ops
