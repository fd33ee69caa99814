// The planner: a call's sizes and strides in, and out comes everything that will run. It touches no GPU, and tests
// pointers only for presence, alignment and equality.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "core/device.h"
#include "core/row_epilogue.h"
#include "plan/hopper_plan.h"
#include "plan/portable_plan.h"
#include "plan/tuning_h100.h"

namespace sdpa_memeff::plan {

enum class Kernel {
  decode,
  hopper_forward,
  portable_forward,
  short_backward,
  hopper_backward,
  portable_backward,
  portable_dq,
  portable_dkv,
  portable_dbias
};

// For tuning and tests: a kernel that gets its pass of every call that it can run.
struct Forced {
  Kernel kernel;
  int variant = -1;  // A row of its table, or any.

  // From a name such as "decode" or "hopper_forward:8". An empty one forces nothing.
  static std::optional<Forced> parse(std::string_view name);
};

// Everything but the call that a plan depends on.
struct Target {
  Device device;
  bool deterministic = false;   // Gradients must repeat bit for bit.
  bool allow_tf32 = false;      // fp32 products may be as coarse as TF32.
  bool force_portable = false;  // Use the portable family on Hopper too.
  bool force_tiles = false;     // For tests: small calls run on the kernels meant for large ones.
  std::optional<Forced> forced;
  const Tuning* tuning = &kTuningH100;
};

struct PortableForward {
  Arithmetic arithmetic;
  BiasSummary bias_summary;
  PortableKernel kernel;
};

struct PortableBackward {
  Arithmetic arithmetic;
  BiasSummary bias_summary;
  float large_logsumexp;                     // Rows past this get their low part,
  std::optional<PortableKernel> refine_lse;  // from the forward kernel.
  // The fused kernel sums dK and dV, and whichever of the other gradients has no kernel of its own below.
  std::optional<PortableKernel> fused;
  BiasGradMode bias_grad;
  bool skips_tiles;  // Some tiles of scores may never be visited.
  std::optional<PortableKernel> dq;
  std::optional<PortableKernel> dkv;
  std::optional<BiasGradientKernel> dbias;
};

using ForwardPlan = std::variant<Decode, HopperForward, PortableForward>;

// One of the three kernels' plans, or Hopper's with the portable one for a delegated bias gradient.
struct BackwardPlan {
  std::optional<ShortBackward> short_backward;
  std::optional<HopperBackward> hopper;
  std::optional<HopperForward> hopper_refine_lse;
  std::optional<PortableBackward> portable;
};

// A call `trains` if it saves its logsumexp. Both throw std::runtime_error for a call that no kernel can run.
ForwardPlan plan_forward(const Problem& problem, bool trains, const Target& target);
BackwardPlan plan_backward(BackwardParams params, const Target& target);

// Both plans of a call as one line of JSON. It has a backward pass if it trains.
std::string describe(const Problem& problem, bool trains, bool needs_grad_bias, const Target& target);

}  // namespace sdpa_memeff::plan
