// What becomes of packed sequences that are longer than their caller said.
#pragma once

#include "core/params.h"
#include "cuda/context.h"

namespace sdpa_memeff::passes {

// After a pass: fills the results of each sequence that the kernels had to cut short with NaN.
void mark_overlong_sequences(const ForwardParams& params, const cuda::Context& context);
void mark_overlong_sequences(const BackwardParams& params, const cuda::Context& context);

}  // namespace sdpa_memeff::passes
