// What the host hands to each portable kernel.
#pragma once

#include "cuda/passes/grad_accum.h"
#include "cuda/passes/merge.h"
#include "cuda/passes/row_stats.h"
#include "cuda/tile/summary.h"
#include "plan/portable_plan.h"

namespace sdpa_memeff::portable {

using plan::Extents, plan::Grid, plan::kStrip, plan::PackGqa, plan::Pass;

// Everything that the scores depend on.
struct Scoring {
  Problem problem;
  tile::TileSummary summary;  // In the kernel's tiles: of the mask if there is one, else of the bias, or absent.
  tile::RangeSummary ranges;
  passes::WorkList work;  // If the kernel's grid has a listing.
  bool aligned_bias;      // The bias has the inputs' dtype and aligned rows.
  plan::Arithmetic arithmetic;
  // Whether ScoreTile applies the scale itself. Otherwise that is left to the exponential, where it is free.
  bool scales_early;
  float late_scale;
  bool allows_plain_tiles;
};

struct ForwardArgs {
  Scoring scoring;
  Grid grid;
  PackGqa gqa;
  plan::Epilogue epilogue;
  RowView out;
  StatView logsumexp;
  float empty_logsumexp;
  passes::PartialOutputs partial;  // For Epilogue::split_k.
  passes::RowStats stats;          // For Epilogue::lse_low.
};

struct QueryGradientArgs {
  Scoring scoring;
  Grid grid;
  RowView grad_out;
  passes::RowStats stats;
  RowView grad_query;
};

struct KeyGradientArgs {
  Scoring scoring;
  Grid grid;
  RowView grad_out;
  passes::RowStats stats;
  RowView grad_key;
  RowView grad_value;
  passes::PartialGrads partial;  // Takes the place of those two when the queries are split.
};

struct BackwardArgs : KeyGradientArgs {
  passes::GradAccum grad_query_sum;  // Each of these three may be absent.
  passes::GradAccum grad_bias_sum;
  ScoreView grad_bias;  // Where every score has its own element.
  passes::BiasMatrices bias_matrices;
};

struct BiasGradientArgs {
  Scoring scoring;
  plan::BiasGradientKernel plan;
  RowView grad_out;
  passes::RowStats stats;
  ScoreView sums;       // The gradient itself, or the first of its partial sums.
  int64_t part_stride;  // From one partial sum to the next.
  bool aligned_sums;    // `sums` has the inputs' dtype and aligned rows.
};

struct ShortBackwardArgs {
  BackwardParams params;
  plan::ShortBackward plan;
  ScoreView sums;                // The bias's gradient, or its partial sums, with the parts for samples.
  bool aligned_sums;             // `sums` has the inputs' dtype and aligned rows, whose padding may be overwritten.
  passes::PartialGrads partial;  // In fp32, one for each of the heads that share K and V.
};

void launch(const plan::Decode& plan, const ForwardArgs& args, const cuda::Context& context);
void launch(const ShortBackwardArgs& args, const cuda::Context& context);

// `variant` is a row of the pass's table.
void launch(int variant, const ForwardArgs& args, int64_t blocks, const cuda::Context& context);
void launch(int variant, const BackwardArgs& args, int64_t blocks, const cuda::Context& context);
void launch(int variant, const QueryGradientArgs& args, int64_t blocks, const cuda::Context& context);
void launch(int variant, const KeyGradientArgs& args, int64_t blocks, const cuda::Context& context);
void launch(int variant, const BiasGradientArgs& args, int64_t blocks, const cuda::Context& context);

// Adds up `parts` contiguous fp32 tensors of these extents, in order.
void sum_bias_gradient(const float* partial, int parts, const Extents& elements, const ScoreView& gradient,
                       const cuda::Context& context);

}  // namespace sdpa_memeff::portable
