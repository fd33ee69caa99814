// What the host hands to each portable kernel.
#pragma once

#include "cuda/prepare/merge.h"
#include "cuda/prepare/row_stats.h"
#include "cuda/tile/summary.h"
#include "plan/strip_plan.h"

namespace sdpa_memeff::portable {

// Everything that the scores depend on.
struct Scoring {
  Problem problem;
  tile::TileSummary summary;  // In the kernel's tiles: of the mask if there is one, else of the bias, or absent.
  bool aligned_bias;          // The bias has the inputs' dtype and aligned rows.
  bool allow_tf32;
};

struct ForwardArgs {
  Scoring scoring;
  Grid grid;
  HeadPacking packing;
  RowView out;
  StatView logsumexp;
  float empty_logsumexp;
  prepare::PartialOutputs partial;  // Takes the place of the results when the keys are split.
  prepare::RowStats stats;          // If it has a residual, the kernel fills in that and writes nothing else.
};

struct QueryGradientArgs {
  Scoring scoring;
  Grid grid;
  RowView grad_out;
  prepare::RowStats stats;
  RowView grad_query;
};

struct KeyGradientArgs {
  Scoring scoring;
  Grid grid;
  RowView grad_out;
  prepare::RowStats stats;
  RowView grad_key;
  RowView grad_value;
  prepare::PartialGrads partial;  // Takes the place of those two when the queries are split.
};

struct BiasGradientArgs {
  Scoring scoring;
  BiasGradientPlan plan;
  RowView grad_out;
  prepare::RowStats stats;
  ScoreView sums;       // The gradient itself, or the first of its partial sums.
  int64_t part_stride;  // From one partial sum to the next.
  bool aligned_sums;    // `sums` has the inputs' dtype and aligned rows.
};

struct ShortBackwardArgs {
  BackwardParams params;
  ShortBackwardPlan plan;
  ScoreView sums;     // The bias's gradient, or its partial sums, with the parts for samples.
  bool aligned_sums;  // `sums` has the inputs' dtype and aligned rows, whose padding may be overwritten.
  bool allow_tf32;
  prepare::PartialGrads partial;  // In fp32, one for each of the heads that share K and V.
};

void launch(const StripForwardPlan& plan, const ForwardArgs& args, const cuda::Context& context);
void launch(const ShortBackwardArgs& args, const cuda::Context& context);

// `variant` is a row of the pass's table.
void launch(int variant, const ForwardArgs& args, int64_t blocks, const cuda::Context& context);
void launch(int variant, const QueryGradientArgs& args, int64_t blocks, const cuda::Context& context);
void launch(int variant, const KeyGradientArgs& args, int64_t blocks, const cuda::Context& context);
void launch(int variant, const BiasGradientArgs& args, int64_t blocks, const cuda::Context& context);

// Adds up `parts` contiguous fp32 tensors of these extents, in order.
void sum_bias_gradient(const float* partial, int parts, const Extents& elements, const ScoreView& gradient,
                       const cuda::Context& context);

}  // namespace sdpa_memeff::portable
