// The forward pass for 16-bit calls with very few keys, on every GPU.
#pragma once

#include "core/params.h"
#include "cuda/context.h"

namespace sdpa_memeff::portable {

inline constexpr int kFewKeys = 32;

inline bool has_few_keys(const Problem& problem) { return problem.dtype != DType::f32 && problem.keys <= kFewKeys; }

void forward_with_few_keys(const ForwardParams& params, const cuda::Context& context);

}  // namespace sdpa_memeff::portable
