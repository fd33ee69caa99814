// The one place that chooses among the kernels.
#include <stdexcept>

#include "plan/planners.h"

namespace sdpa_memeff::plan {
namespace {

// cuBLAS keeps small products in fp32 even where TF32 is allowed, and they would gain us little.
Target with_precision_for(const Problem& problem, Target target) {
  target.allow_tf32 &= !problem.batch_invariant && smaller(problem.queries, problem.keys) >= 256 &&
                       smaller(problem.head_dim, problem.value_dim) >= 32;
  return target;
}

// Whether to ask a kernel's planner: as `by_default` says, unless a kernel of the same pass is forced.
bool tries(Kernel kernel, bool by_default, const Target& target) {
  const auto is_forward = [](Kernel which) { return which <= Kernel::portable_forward; };
  const bool overruled = target.forced && is_forward(target.forced->kernel) == is_forward(kernel);
  return overruled ? target.forced->kernel == kernel : by_default;
}

bool is_hopper(const Target& target) { return target.device.compute_capability == 90; }
int widest(const Problem& problem) { return larger(problem.head_dim, problem.value_dim); }

// The strips of queries that read the same K and V.
int64_t count_readers(const Problem& problem) {
  const Grid grid = grid_of_strips(problem);
  return int64_t{grid.tiles} * grid.heads / problem.key_heads;
}

// Both passes of an fp32 call must round its scores alike. Otherwise the backward pass finds other weights than those
// behind the output, a row of dS no longer sums to 0, and dQ picks up whatever the keys have in common. So for a call
// that trains, this alone picks the family, and the batch, which vmap may change between the passes, has no say.
//
// These calls are bound by memory, and Hopper's passes that cut K and V into pieces would multiply their traffic. But
// the backward pass of a short head that is too wide for strips would fill little of the portable tiles.
bool fp32_stays_portable(const Problem& problem, bool trains, const Tuning& tuning) {
  if (!is_short(problem)) return count_readers(problem) <= tuning.fp32_portable_readers;
  return !trains || widest(problem) <= kWidestShortBackward;
}

bool suits_hopper(const Problem& problem, bool trains, const Target& target) {
  if (target.force_portable) return false;
  // Only the portable kernel reads pages of fp32 or of wide heads, and they must give the bits that dense keys do.
  if (problem.batch_invariant) return problem.dtype != DType::f32 && widest(problem) <= 256;
  return problem.dtype != DType::f32 || target.force_tiles || !fp32_stays_portable(problem, trains, *target.tuning);
}

bool suits_decode(const Problem& problem, bool trains, const Target& target) {
  const Tuning& tuning = *target.tuning;
  if (target.force_tiles || problem.batch_invariant) return false;
  // A call that is over in a step or two of each warp is mostly launches, of which this kernel needs only one.
  const double steps = 1. * grid_of_strips(problem).blocks() * ceil_div(problem.keys, kStrip) *
                       larger(problem.head_dim, 64) / (64 * target.device.multiprocessors);
  const bool few_keys = problem.keys <= tuning.decode_keys;
  const int64_t readers = count_readers(problem);
  if (problem.dtype != DType::f32) {
    // Hopper's tiles take many queries past a few keys at the speed of memory.
    return (few_keys && (is_short(problem) || !is_hopper(target))) || readers == 1 || steps <= tuning.decode_steps;
  }
  // fp32 can afford more, since Hopper's kernels need further passes. But a block has room for few warps of wide
  // strips.
  const bool portable = fp32_stays_portable(problem, trains, tuning);
  if (widest(problem) > kWidestShortBackward) {
    return (portable && readers <= tuning.fp32_portable_readers) || (!trains && steps <= tuning.decode_steps_wide_fp32);
  }
  return portable ||
         (!trains && (few_keys || readers <= tuning.decode_readers_fp32 || steps <= tuning.decode_steps_fp32));
}

// With few of its blocks to a multiprocessor, Hopper's own kernel is as fast.
bool suits_short_backward(const Problem& problem, const ShortBackward& plan, const Target& target) {
  const bool crowded = plan.shared_bytes * target.tuning->short_backward_blocks > target.device.shared_memory;
  return !target.force_tiles && !(is_hopper(target) && problem.dtype != DType::f32 && crowded);
}

}  // namespace

BiasGradMode choose_bias_grad(const BackwardParams& params, bool deterministic) {
  const Problem& problem = params.problem;
  const ScoreView& grad = params.grad_bias;
  if (!grad) return BiasGradMode::none;
  // Under a cap the kernel never holds the bias's gradient, only that of the products.
  if ((!grad.query_stride && problem.queries > 1) || (!grad.key_stride && problem.keys > 1) ||
      !problem.score.is_linear()) {
    return BiasGradMode::delegated;
  }
  if ((!grad.batch_stride && problem.batch > 1) || (!grad.head_stride && problem.heads > 1)) {
    return deterministic ? BiasGradMode::delegated : BiasGradMode::reduced;
  }
  // In 16 bits, what is stored is the very tile that is multiplied by K.
  const bool can_store = grad.dtype == DType::f32 || grad.has_aligned_rows();
  return can_store ? BiasGradMode::stored : BiasGradMode::delegated;
}

ForwardPlan plan_forward(const Problem& problem, bool trains, const Target& given) {
  const Target target = with_precision_for(problem, given);
  if (tries(Kernel::decode, suits_decode(problem, trains, target), target)) {
    if (const auto plan = plan_decode(problem, target)) return *plan;
  }
  if (is_hopper(target) && tries(Kernel::hopper_forward, suits_hopper(problem, trains, target), target)) {
    if (const auto plan = plan_hopper_forward(problem, trains, target)) return *plan;
    if (problem.batch_invariant && problem.keys > 1) {
      throw std::runtime_error("sdpa_memeff: a batch-invariant call needs a bias with dense, aligned rows of keys");
    }
  }
  return plan_portable_forward(problem, target);
}

BackwardPlan plan_backward(BackwardParams params, const Target& given) {
  // Gradients need not be batch invariant, but fp32 must follow its forward pass.
  params.problem.batch_invariant &= params.problem.dtype == DType::f32;
  const Problem& problem = params.problem;
  const Target target = with_precision_for(problem, given);
  if (const auto plan = plan_short_backward(params, target)) {
    if (tries(Kernel::short_backward, suits_short_backward(problem, *plan, target), target)) return {plan};
  }

  BackwardPlan plan;
  if (is_hopper(target) && tries(Kernel::hopper_backward, suits_hopper(problem, /*trains=*/true, target), target)) {
    plan.hopper = plan_hopper_backward(params, target);
  }
  if (!plan.hopper) return {.portable = plan_portable_backward(params, kLargeLogsumexp, target)};

  if (plan.hopper->bias_grad == BiasGradMode::delegated) {
    // The portable family rounds fp32 scores differently, so it sums every row again.
    plan.portable = plan_portable_backward({.problem = problem, .grad_bias = params.grad_bias},
                                           problem.dtype == DType::f32 ? 0 : kLargeLogsumexp, target);
    if (!params.grad_query && !params.grad_key && !params.grad_value) plan.hopper.reset();
  }
  if (plan.hopper && problem.bias) plan.hopper_refine_lse = plan_hopper_refine_lse(problem, target);
  return plan;
}

}  // namespace sdpa_memeff::plan
