// After a pass over packed sequences, writes what no attention kernel did.
#pragma once

#include "core/params.h"
#include "cuda/context.h"

namespace sdpa_memeff::passes {

// Rows of no sequence get zeros, and the logsumexp its padding. A sequence that is longer than its caller said, and was
// cut short, gets NaN. So does everything if the offsets make no sense.
void finish_packed(const ForwardParams& params, const cuda::Context& context);
void finish_packed(const BackwardParams& params, const cuda::Context& context);

}  // namespace sdpa_memeff::passes
