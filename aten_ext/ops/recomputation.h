// Keeps the recomputation of a checkpointed call with dropout on the backend that ran it first, whatever the switch
// says by then. The backends' dropout streams differ, so any other would give the gradients of another mask.
//
// A recomputation runs inside a backward pass, from the generator's state that the first call started from. So each
// call with dropout is noted under that state, and one that is made inside a backward pass looks for its note.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace sdpa_memeff::ops {

// What the forward pass did with a call. Outside a backward pass there is only the switch as it stands.
struct Precedent {
  bool enabled;
  std::optional<bool> ours;  // Unknown if the generator was not restored, or cannot be read.
};

// A call with dropout that is about to run, on a device that we have kernels for.
class DropoutCall {
 public:
  DropoutCall(const at::Tensor& query, const at::Tensor& key);

  Precedent precedent() const;
  // `has_node` says that autograd has already made the call's node, as it has by the time that a kernel runs.
  void note(bool ours, bool has_node) const;

 private:
  std::optional<uint64_t> fingerprint_;  // Of the generator's state and the call's size.
};

void note_switch(bool enabled);

}  // namespace sdpa_memeff::ops
