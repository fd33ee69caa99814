// What the shim tells our kernel for PyTorch's efficient op, for which that op has no arguments.
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

namespace sdpa_memeff::ops {

enum class Kernel { undecided, ours, stock };

struct Handoff {
  Kernel kernel = Kernel::undecided;       // Whose is to run. If undecided, the switch says.
  const c10::TensorImpl* query = nullptr;  // The output for this query is to get these strides.
  at::IntArrayRef out_strides;
};

// Holds for the forward passes on this thread while it lives.
class HandoffScope {
 public:
  explicit HandoffScope(const Handoff& handoff) : before_(std::exchange(current_, handoff)) {}
  ~HandoffScope() { current_ = before_; }

  static Kernel kernel() { return current_.kernel; }
  // Empty if the shim has no wish.
  static at::IntArrayRef out_strides(const at::Tensor& query) {
    return current_.query == query.unsafeGetTensorImpl() ? current_.out_strides : at::IntArrayRef();
  }

 private:
  static inline thread_local Handoff current_;
  Handoff before_;
};

}  // namespace sdpa_memeff::ops
