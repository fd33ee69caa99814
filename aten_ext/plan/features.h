// What a call asks of a kernel. Each row of a variant table declares what it can do, and gets no call that needs more.
#pragma once

#include "core/params.h"

namespace sdpa_memeff::plan {

using Features = uint32_t;

namespace feature {
enum : Features {
  half = 1 << 0,  // fp16 and bf16 inputs.
  fp32 = 1 << 1,
  general_score = 1 << 2,  // A ScoreMod that is not plain. Batch-invariant calls all take this path.
  bias = 1 << 3,
  loose_bias = 1 << 4,  // One that TMA cannot load, for its strides or its alignment.
  mask = 1 << 5,
  band = 1 << 6,
  varlen = 1 << 7,
  open_end = 1 << 8,  // See Problem::has_open_end.
  dropout = 1 << 9,
  ranges = 1 << 10,
  paged = 1 << 11,
  sinks = 1 << 12,
  score_function = 1 << 13,  // A ScoreMod that does more than scale.
  wide_bias = 1 << 14,       // In fp32, beside 16-bit inputs.
};
}

inline constexpr Features kHiding =
    feature::mask | feature::band | feature::varlen | feature::open_end | feature::ranges;
inline constexpr Features kUnmasked = feature::half | feature::band | feature::dropout;
inline constexpr Features kBare = feature::half | kHiding | feature::sinks;
inline constexpr Features kPlain = kBare | feature::dropout;
inline constexpr Features kAnyBias = feature::bias | feature::wide_bias;
inline constexpr Features kBiased = kPlain | kAnyBias | feature::general_score | feature::score_function;
inline constexpr Features kPaged = kBiased | feature::paged;
inline constexpr Features kFp32 = (kBiased & ~feature::half & ~feature::wide_bias) | feature::fp32;
inline constexpr Features kAnyHalf = kPaged | feature::loose_bias;
inline constexpr Features kAnyFp32 = kFp32 | feature::paged | feature::loose_bias;

// Even unused, a feature takes registers and branches, which short items feel. So a row that such calls run on is also
// compiled in a common form, without these.
inline constexpr Features kRare =
    feature::ranges | feature::paged | feature::sinks | feature::score_function | feature::wide_bias;

constexpr Features in_form(Features features, bool common) { return common ? features & ~kRare : features; }

constexpr int element_bytes(Features features) { return features & feature::fp32 ? 4 : 2; }

inline Features features_of(const Problem& problem) {
  // A new member of Problem does not compile until it is named here, and so has been given its feature.
  const auto& [dtype, batch, heads, key_heads, queries, keys, head_dim, value_dim, score, query, key, value, pages,
               varlen, band, ranges, mask, bias, sinks, dropout, batch_invariant] = problem;
  const auto when = [](bool holds, Features features) { return holds ? features : 0; };
  return when(dtype == DType::f16 || dtype == DType::bf16, feature::half) | when(dtype == DType::f32, feature::fp32) |
         when(!score.is_plain() || batch_invariant, feature::general_score) | when(bool{bias}, feature::bias) |
         when(bias && !bias.has_aligned_rows(), feature::loose_bias) | when(bool{mask}, feature::mask) |
         when(band.bounded(), feature::band) | when(bool{varlen}, feature::varlen) |
         when(problem.has_open_end(), feature::open_end) | when(bool{dropout}, feature::dropout) |
         when(bool{ranges}, feature::ranges) | when(bool{pages}, feature::paged) | when(bool{sinks}, feature::sinks) |
         when(!score.only_scales(), feature::score_function) | when(bias && bias.dtype != dtype, feature::wide_bias);
}

inline bool is_common(const Problem& problem) { return !(features_of(problem) & kRare); }

// A call that needs no more than kFeatures, with what it lacks as constants, so that the compiler drops the code.
template <Features kFeatures, DType kType>
SDPA_HOST_DEVICE Problem narrowed(Problem problem) {
  if (!(kFeatures & feature::score_function)) problem.score = {.scale = problem.score.scale};
  if (!(kFeatures & feature::varlen)) problem.varlen = {};
  if (!(kFeatures & feature::mask)) problem.mask = {};
  if (!(kFeatures & feature::bias)) problem.bias = {};
  if (!(kFeatures & feature::wide_bias)) problem.bias.dtype = kType;
  if (!(kFeatures & feature::dropout)) problem.dropout = {};
  if (!(kFeatures & feature::ranges)) problem.ranges = {};
  if (!(kFeatures & feature::paged)) problem.pages.table = nullptr;
  if (!(kFeatures & feature::sinks)) problem.sinks = {};
  return problem;
}

}  // namespace sdpa_memeff::plan
