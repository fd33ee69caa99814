// The CPU back end's front door. Views may have any strides and alignment, and head dims any size.
// The caller has checked the contents of offsets, key counts and tables of pages.
#pragma once

#include "core/params.h"

namespace sdpa_memeff::cpu {

void forward(const ForwardParams& params);

// Repeats bit for bit at a given number of threads.
void backward(const BackwardParams& params);

// Fills a contiguous [batch_heads, queries.end - queries.begin, keys] tensor with DropoutStream::uniform.
void fill_dropout_uniforms(float* uniforms, int64_t batch_heads, Range queries, int keys, const Dropout& dropout);

// Packs a [batch, heads, queries, keys] bool mask of any strides into a contiguous one of DType::bits.
void pack_mask(const ScoreView& from, uint32_t* to, int batch, int heads, int queries, int keys);

}  // namespace sdpa_memeff::cpu
