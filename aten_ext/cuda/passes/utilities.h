// The passes that the binding calls by themselves.
#pragma once

#include "core/params.h"
#include "cuda/context.h"

namespace sdpa_memeff::cuda {

// For graph capture: copies the generator's state on the device, as *seed and (*offset + increment) | kOffsetMark.
void save_generator_state(const int64_t* seed, const int64_t* offset, uint64_t increment, int64_t* saved_seed,
                          int64_t* saved_offset, void* stream);

// Fills a contiguous [batch_heads, queries, keys] tensor with DropoutStream::uniform, for this range of queries.
void fill_dropout_uniforms(float* uniforms, int64_t batch_heads, Range queries, int keys, const Dropout& dropout,
                           void* stream);

// Copies a [batch, heads, queries, keys] bias of any strides to one with dense keys, at memory speed also when the
// source's innermost dimension is heads. Each row of `to` is padded to a multiple of 8 keys, and zeros go there.
void copy_scores(const ScoreView& from, const ScoreView& to, int batch, int heads, int queries, int keys, void* stream);

// Packs a [batch, heads, queries, keys] bool mask of any strides into a contiguous one of DType::bits.
void pack_mask(const ScoreView& from, uint32_t* to, int batch, int heads, int queries, int keys,
               const Context& context);

}  // namespace sdpa_memeff::cuda
