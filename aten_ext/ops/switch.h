// The process-wide switches, and the overrides that they govern.
//
// The overrides are registered at the first enable() and stay, handing calls to PyTorch's own kernels while we are off.
// That keeps a backward pass with its forward pass, and switching never edits the dispatcher under another thread.
#pragma once

#include <torch/library.h>

#include <atomic>

#include "plan/plan.h"

namespace sdpa_memeff::ops {

struct Switches {
  std::atomic<bool> enabled = false;
  std::atomic<bool> batch_invariant = false;  // A call asks is_batch_invariant().
  std::atomic<bool> observed = false;         // The shim reports each call to Python.
  std::atomic<bool> force_portable = false;
  std::atomic<int> portable_memory = plan::kA100Memory;  // The shared memory that they get when forced.
  std::atomic<bool> force_tiles = false;
  // For the tuner and tests, which set them while no call runs.
  plan::Tuning tuning;
  std::optional<plan::Forced> forced;
};
inline Switches switches;

inline bool is_enabled() { return switches.enabled.load(std::memory_order_relaxed); }

// Each adds its kernels to a library of aten implementations for one dispatch key.
void override_composite(torch::Library& library);
void override_dropout_mask(torch::Library& library);
void override_kernels(torch::Library& library, c10::DispatchKey key);
void override_metas(torch::Library& library);
void override_fused_ops(torch::Library& library);
void override_derivatives(torch::Library& library, c10::DispatchKey key);

}  // namespace sdpa_memeff::ops
