// Passes over whole [batch, head, query, key] tensors. The others are in utilities.h.
#pragma once

#include "core/params.h"
#include "cuda/context.h"

namespace sdpa_memeff::passes {

void clear_scores(const ScoreView& to, const Problem& problem, const cuda::Context& context);

}  // namespace sdpa_memeff::passes
