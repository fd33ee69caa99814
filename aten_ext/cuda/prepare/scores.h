// Passes over whole [batch, head, query, key] tensors. cuda::copy_scores is the other one.
#pragma once

#include "core/params.h"
#include "cuda/context.h"

namespace sdpa_memeff::prepare {

void clear_scores(const ScoreView& to, const Problem& problem, const cuda::Context& context);

}  // namespace sdpa_memeff::prepare
