// The inner loops, each over one row of a tile. simd.cpp is compiled once for each instruction set.
#pragma once

#include "core/dropout.h"
#include "core/score_mod.h"
#include "core/views.h"

namespace sdpa_memeff::cpu {

// A `width` below is a multiple of this: a whole number of vectors, and of the dropout stream's blocks.
inline constexpr int kLanes = 16;

inline constexpr int kQueryTile = 64;
inline constexpr int kKeyTile = 256;

// Row pitches of the buffers that have a query, or a key, in each column. Not powers of two, which would crowd a
// column into a few cache sets.
inline constexpr int kQueryPitch = kQueryTile + kLanes;
inline constexpr int kKeyPitch = kKeyTile + kLanes;

// result[i, j] (+)= sum over k < depth of left[i, k] * right[k, j]
struct Operands {
  const float* left;
  int64_t left_pitch;
  const float* right;
  int64_t right_pitch;
  float* result;
  int64_t result_pitch;
  int depth;
  bool accumulate;
};

struct Simd {
  // to[i] = from[i * stride] * factor, to and from fp32.
  void (*widen)(DType dtype, const void* from, int64_t stride, float* to, int count, float factor);
  void (*narrow)(DType dtype, const float* from, void* to, int64_t stride, int count, float factor);
  void (*transpose)(const float* from, int64_t from_pitch, float* to, int64_t to_pitch, int rows, int columns);

  // Adds each element's terms one by one, so that its bits depend on neither the product's shape nor its place in it.
  void (*multiply_in_order)(const Operands& operands, int rows, int columns);

  // Turns products that already have their scale into scores, but for ALiBi. `bias` and `derivatives` may be null.
  void (*to_scores)(float* row, int count, const ScoreMod& mod, const float* bias, float* derivatives);
  // The row's first key lies `distance` ahead of its diagonal.
  void (*add_alibi)(float* scores, int count, float slope, int distance);
  void (*multiply)(float* row, int count, float factor);
  // Sets scores to -inf where the mask is zero.
  void (*hide)(float* scores, const uint8_t* mask, int64_t stride, int count);
  void (*hide_by_bits)(float* scores, const uint32_t* words, int width);

  // Which value comes out is unspecified when the row holds a NaN.
  float (*largest)(const float* scores, int width);
  // Replaces each score by exp(score - shift), and returns their sum.
  float (*exponentiate)(float* scores, int width, float shift);

  // The draws of a tile whose first query and key are multiples of kLanes, as [rows, kKeyPitch].
  void (*draw)(const DropoutStream& stream, uint32_t batch_head, int query, int rows, int key, int width,
               uint16_t* draws);
  // Zeroes the entries whose draw is below the threshold.
  void (*drop)(float* row, const uint16_t* draws, int width, uint32_t threshold);

  // Turns the gradient of the weights into that of the scores: weights * (gradient * keep_scale - delta).
  void (*softmax_gradient)(float* gradient, const float* weights, int width, float keep_scale, float delta);
};

// The loops for the best instruction set that ATen allows on this processor.
const Simd& simd();

}  // namespace sdpa_memeff::cpu
