// Keeps the recomputation of a checkpointed call on the backend that ran it first, whatever the switch says by then.
// Another backend would save other tensors and, worse, draw another dropout mask.
//
// A recomputation runs inside a backward pass, from the generator's state that the first call started from. So each
// call with dropout is noted under that state, and one that is made inside a backward pass looks for its note. Any
// other goes by the switch as it stood in the forward pass.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace sdpa_memeff::ops {

// What the forward pass did with a call. Outside a backward pass there is only the switch as it stands.
struct Precedent {
  bool enabled;
  std::optional<bool> ours;  // Unknown if the generator was not restored, or cannot be read.
};

// A call that is about to run. It `draws` if it has dropout, on a device that we have kernels for.
class NotedCall {
 public:
  NotedCall(const at::Tensor& query, const at::Tensor& key, bool draws);

  Precedent precedent() const;
  // `has_node` says that autograd has already made the call's node, as it has by the time that a kernel runs.
  void note(bool ours, bool has_node) const;

 private:
  std::optional<uint64_t> fingerprint_;  // Of the generator's state and the call's size.
};

void note_switch(bool enabled);
void note_invariance(bool on);

// The switch as it stands. For a backward pass and its recomputations, as it stood in the forward pass.
bool is_batch_invariant();

}  // namespace sdpa_memeff::ops
