// Keeps the recomputation of a checkpointed call on the backend that ran it first, whatever the switch says by then.
// Another backend would save other tensors and, worse, draw another dropout mask.
//
// A recomputation runs inside a backward pass, from the generator's state that the first call started from. So each
// call with dropout is noted under that state, and one that is made inside a backward pass looks for its note. Any
// other goes by the switch as it stood in the forward pass.
//
// A compiled graph need not call us at all. So one with dropout is guarded on the switch, and runs only where an eager
// call would have found it as the graph was traced.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace sdpa_memeff::ops {

// What the forward pass did with a call. Outside a backward pass there is only the switch as it stands.
struct Precedent {
  bool enabled;
  std::optional<bool> ours;  // Unknown if the generator was not restored, or cannot be read.
};

// What a note answers: whether our kernels got the call, or whether its mask object was kept from becoming a tensor.
enum class Question { backend, structure };

// A call that is about to run. It `draws` if it has dropout, on a device that we have kernels for.
class NotedCall {
 public:
  NotedCall(const at::Tensor& query, const at::Tensor& key, bool draws, Question question = Question::backend);
  NotedCall() : draws_(true) {}  // The calls with dropout of a compiled graph, which have no fingerprint.

  Precedent precedent() const;
  // `has_node` says that autograd has already made the call's node, as it has by the time that a kernel runs.
  void note(bool enabled, bool ours, bool has_node) const;

 private:
  bool draws_;
  Question question_ = Question::backend;
  std::optional<uint64_t> fingerprint_;  // Of the generator's state, the call's size and the question.
};

void note_switch(bool enabled);
void note_invariance(bool on);

// The switches as they stand. For a backward pass and its recomputations, as they stood in the forward pass.
bool was_enabled();
bool is_batch_invariant();

}  // namespace sdpa_memeff::ops
