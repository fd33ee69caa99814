// The CUDA back end's front door. Nothing here includes a torch or a CUDA header, or waits for the GPU.
//
// Every RowView starts on kRowAlignment bytes, and its strides and its channel count are multiples of that many bytes.
// An input's batch and head strides may be 0; its row stride only when it has one row. Where grad_bias has aligned
// rows, each row's padding up to the next 16 bytes may be overwritten. CUDA errors are thrown as std::runtime_error.
#pragma once

#include <string>

#include "core/params.h"
#include "cuda/context.h"

namespace sdpa_memeff::cuda {

inline constexpr int kRowAlignment = 16;

// Whether this build has kernels that run on such a device.
bool has_kernels_for(const Device& device);

void forward(const ForwardParams& params, const Context& context);
void backward(const BackwardParams& params, const Context& context);

// What forward() would launch. Pointers are only tested for presence and alignment.
struct Description {
  std::string family;  // "hopper" or "portable".
  int query_tile;
  int key_tile;
  int key_splits;
};
Description describe(const Problem& problem, bool keeps_logsumexp, const Device& device, const Settings& settings);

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
