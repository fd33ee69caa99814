// The CPU back end's front door. Views may have any strides and alignment, and head dims any size.
#pragma once

#include "core/params.h"

namespace sdpa_memeff::cpu {

void forward(const ForwardParams& params);

// Repeats bit for bit at a given number of threads.
void backward(const BackwardParams& params);

// Fills a contiguous [batch_heads, queries.end - queries.begin, keys] tensor with DropoutStream::uniform.
void fill_dropout_uniforms(float* uniforms, int64_t batch_heads, Range queries, int keys, const Dropout& dropout);

}  // namespace sdpa_memeff::cpu
