#include "ops/switch.h"

#include <deque>
#include <mutex>

#include "ops/backend.h"
#include "ops/quiet.h"
#include "ops/recomputation.h"

namespace sdpa_memeff::ops {
namespace {

void register_overrides() {
  using enum c10::DispatchKey;
  const QuietScope quiet;  // The dispatcher warns of any override.
  // Never destroyed, because other threads may still be calling attention while the process exits.
  static auto& libraries = *new std::deque<torch::Library>;
  const auto library_for = [](c10::DispatchKey key) -> torch::Library& {
    return libraries.emplace_back(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  };

  const auto override_device = [&](c10::DispatchKey device, c10::DispatchKey autograd) {
    override_kernels(library_for(device), device);
    override_dropout_mask(library_for(device));
    override_derivatives(library_for(autograd), autograd);
  };
  override_device(CPU, AutogradCPU);
  if constexpr (kWithCuda) override_device(CUDA, AutogradCUDA);
  override_metas(library_for(Meta));
  // vmap holds its own pointers to PyTorch's composite.
  for (const c10::DispatchKey key : {CompositeImplicitAutograd, FuncTorchBatchedDecomposition, FuncTorchVmapMode}) {
    override_composite(library_for(key));
  }
}

// Sets a switch that needs the overrides, and returns what it was.
bool flip(std::atomic<bool>& state, bool on) {
  static std::once_flag registered;
  if (on) std::call_once(registered, register_overrides);
  return state.exchange(on);
}

bool set_enabled(bool on) {
  const bool before = flip(switches.enabled, on);
  if (before != on) note_switch(on);
  return before;
}

bool set_batch_invariant(bool on) {
  static std::once_flag registered;
  const auto watch_fused_ops = [] {
    override_fused_ops(
        *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__));
  };
  if (on) std::call_once(registered, watch_fused_ops);
  const bool before = flip(switches.batch_invariant, on);
  if (before != on) note_invariance(on);
  return before;
}

}  // namespace

// Each setter returns the previous value.
TORCH_LIBRARY_FRAGMENT(sdpa_memeff, library) {
  library.def("is_enabled() -> bool", [] { return is_enabled(); });
  library.def("set_enabled(bool on) -> bool", &set_enabled);
  library.def("is_batch_invariant() -> bool", &is_batch_invariant);
  library.def("set_batch_invariant(bool on) -> bool", &set_batch_invariant);
  library.def("set_observed(bool on) -> bool", [](bool on) { return flip(switches.observed, on); });
  library.def("set_force_portable(bool on) -> bool", [](bool on) { return switches.force_portable.exchange(on); });
  library.def("set_portable_memory(int bytes) -> int",
              [](int64_t bytes) -> int64_t { return switches.portable_memory.exchange(bytes); });
  library.def("set_force_tiles(bool on) -> bool", [](bool on) { return switches.force_tiles.exchange(on); });
}

}  // namespace sdpa_memeff::ops
