// Every choice between our kernels and PyTorch's. The rules for a call of SDPA are in plan/route.h.
#pragma once

#include <utility>

#include "ops/efficient_op.h"
#include "plan/route.h"

namespace sdpa_memeff::ops {

struct Decision {
  plan::Route route;
  at::SymDimVector leading;  // The output's sizes without its last two, if the call is ours.
};

// For a call of SDPA that is about to run. Both check a call that we may take.
Decision decide_route(const UserCall& call);
// For one that is not, with the switch in this position.
Decision foresee_route(const UserCall& call, bool enabled);

// Whether a call of a backward op follows a forward pass of ours.
bool is_our_backward(const EfficientOp& op);
// For a call of an efficient op on a GPU, where PyTorch has a kernel too.
bool runs_on_our_kernel(const EfficientOp& op);

// Throws if a forward op of PyTorch's is about to break the promise of batch invariance.
void check_stock_may_run(const c10::OperatorHandle& op);

enum class Kernel { undecided, ours, stock };

// What the shim tells the efficient op, which has no arguments for it.
struct Handoff {
  Kernel kernel = Kernel::undecided;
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
