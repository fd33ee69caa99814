// The Hopper kernels that get built. The build makes one file of each row, so keep a row to one line.
//
// A 16-bit row serves fp16 and bf16. Tiles are padded with zeros, so a call runs on any row that is wide enough.
#pragma once

#include "plan/features.h"

namespace sdpa_memeff::plan {

struct ForwardVariant {
  Features features;
  int head_dim;
  int value_dim = head_dim;  // A wider V is done in slices, each of which recomputes the scores.
  int warpgroups = 2;        // Each takes 64 queries.
  int key_tile = 128;        // At most 128.
  int query_stages = 2;      // A second stage lets the next item's Q arrive early.
  int stages = 2;            // Of K. In fp32, of fp16x2 pieces.
  int value_stages = stages;
  int bias_stages = stages;
  // Q and K pass through in chunks of head_dim channels, so any head dim fits; V follows through K's buffers.
  bool chunked = false;
  int blocks = 1;  // On one multiprocessor.
  // Only for a V that is the first channels of K, and so is not loaded. Two warpgroups take the same 64 queries: the
  // first makes the weights, and each makes half of the output's channels.
  bool latent = false;

  constexpr int query_tile() const { return latent ? 64 : 64 * warpgroups; }
  constexpr bool has_common_form() const { return !chunked && !latent && features != kPlain; }
  // An fp32 Q is split by the warps that use it, and stays in their registers. That spares the pass over it, and half
  // of what the scores would read from shared memory.
  constexpr bool splits_queries() const { return features == kFp32 && head_dim <= 64 && !chunked; }
  // The output can leave through Q's buffer, by TMA, while the next item runs from the other.
  constexpr bool can_stage_output() const { return features != kFp32 && query_stages > 1 && !chunked; }
};

// clang-format off
inline constexpr ForwardVariant kForwardVariants[] = {
    {.features = kPlain, .head_dim = 32, .warpgroups = 3, .stages = 4},
    {.features = kPlain, .head_dim = 48, .warpgroups = 3, .stages = 4},
    {.features = kPlain, .head_dim = 64, .warpgroups = 1, .key_tile = 64, .stages = 3, .blocks = 3},
    {.features = kPlain, .head_dim = 64, .stages = 4},
    {.features = kPlain, .head_dim = 64, .warpgroups = 3, .stages = 4},
    {.features = kPlain, .head_dim = 80, .value_stages = 3},
    {.features = kPlain, .head_dim = 96, .value_stages = 3},
    {.features = kPlain, .head_dim = 128, .warpgroups = 1, .key_tile = 64, .query_stages = 1, .stages = 3, .blocks = 2},
    {.features = kPlain, .head_dim = 128, .value_stages = 3},
    {.features = kPlain, .head_dim = 160, .key_tile = 112, .query_stages = 1},
    {.features = kPlain, .head_dim = 192, .value_dim = 128, .query_stages = 1},
    {.features = kPlain, .head_dim = 192, .key_tile = 112, .query_stages = 1},
    {.features = kPlain, .head_dim = 256, .key_tile = 80, .query_stages = 1},
    {.features = kPlain, .head_dim = 512, .value_dim = 256, .key_tile = 32, .query_stages = 1},
    {.features = kPaged, .head_dim = 32, .warpgroups = 3},
    {.features = kPaged, .head_dim = 64, .warpgroups = 1, .key_tile = 64, .blocks = 3},
    {.features = kPaged, .head_dim = 64, .stages = 3},
    {.features = kPaged, .head_dim = 64, .warpgroups = 3},
    {.features = kPaged, .head_dim = 80, .warpgroups = 3, .key_tile = 64, .value_stages = 3},
    {.features = kPaged, .head_dim = 128, .warpgroups = 1, .key_tile = 64, .query_stages = 1, .blocks = 2},
    {.features = kPaged, .head_dim = 128, .query_stages = 1},
    {.features = kPaged, .head_dim = 256, .key_tile = 64, .query_stages = 1},
    {.features = kBiased, .head_dim = 64, .value_dim = 256, .key_tile = 96, .query_stages = 6, .stages = 8, .bias_stages = 1, .chunked = true},
    {.features = kFp32, .head_dim = 32, .key_tile = 64, .query_stages = 1, .stages = 4, .bias_stages = 2},
    {.features = kFp32, .head_dim = 32, .warpgroups = 3, .key_tile = 64, .query_stages = 1, .stages = 3, .bias_stages = 2},
    {.features = kFp32, .head_dim = 48, .key_tile = 64, .query_stages = 1, .stages = 4, .bias_stages = 2},
    {.features = kFp32, .head_dim = 64, .key_tile = 64, .query_stages = 1, .stages = 4, .bias_stages = 2},
    {.features = kFp32, .head_dim = 96, .key_tile = 64, .query_stages = 1, .bias_stages = 1},
    {.features = kFp32, .head_dim = 128, .key_tile = 64, .query_stages = 1, .bias_stages = 1},
    {.features = kFp32, .head_dim = 64, .value_dim = 256, .key_tile = 64, .query_stages = 4, .stages = 4, .bias_stages = 1, .chunked = true},
    {.features = kPaged & ~kAnyBias, .head_dim = 576, .value_dim = 512, .key_tile = 64, .query_stages = 1, .latent = true},
};
// clang-format on

// With 128 keys a tile, each of two warpgroups takes 64 of them; past 128 channels, it has registers for only half of
// the queries' scores at a time. The widest heads leave room for only 64 keys a block, and short sequences have no
// more. Such a row is by_gradient() if it takes no bias. Otherwise it has the wide form, in which each warpgroup takes
// half of the queries for the scores, and half of the channels after that.
//
// Of rows that cost the same, the planner takes the first.
struct BackwardVariant {
  Features features;
  int head_dim;
  int value_dim = head_dim;
  int query_tile = 64;
  int key_tile = 128;
  int key_stages = 1;    // Of K and V; a second lets the next item's arrive early.
  int query_stages = 2;  // Of Q, the rows' statistics and a staged bias.
  int grad_stages = 2;   // Of dO.
  int score_stages = 2;  // Of the tiles that the warpgroups hand each other.
  bool bulk_dq = true;   // There is room to pass dQ through shared memory to a bulk reduction.
  // Above 0, all operands pass through so many pairs of buffers, 64 channels at a time, and any head dim fits. The
  // gradients are then done in slices of head_dim channels, each of which recomputes the scores.
  int chunk_stages = 0;

  constexpr bool chunked() const { return chunk_stages > 0; }
  // Three warpgroups each make one gradient; see backward_by_gradient.cuh.
  constexpr bool by_gradient() const { return key_tile == 64 && !(features & feature::bias); }
  // The bias and its gradient pass through shared memory. The other variants read and write them from registers.
  constexpr bool stages_bias() const { return features == kBiased && !chunked(); }
  // For HopperBackward::lean. Wider plain heads gain nothing from it, since shared memory sets their pace.
  constexpr bool has_lean_form() const {
    return key_tile == 128 && (features == kBiased || (features == kPlain && head_dim <= 64));
  }
  constexpr bool has_common_form() const { return has_lean_form() && features != kPlain; }
  // For DqMode::fused. The passes that this spares cost too little with narrow heads.
  constexpr bool can_fuse_dq() const { return bulk_dq && head_dim > 32; }
  // No fewer than the warpgroups hold of dQ, padding included.
  constexpr int dq_channels() const { return round_up(head_dim, head_dim > 128 ? 128 : head_dim > 32 ? 64 : 32); }
};

// clang-format off
inline constexpr BackwardVariant kBackwardVariants[] = {
    {.features = kPlain, .head_dim = 32, .query_tile = 128, .key_stages = 2},
    {.features = kPlain, .head_dim = 48, .query_tile = 128, .key_stages = 2},
    {.features = kPlain, .head_dim = 64, .query_tile = 128, .key_stages = 2},
    {.features = kPlain, .head_dim = 80},
    {.features = kPlain, .head_dim = 96},
    {.features = kPlain, .head_dim = 128},
    {.features = kPlain, .head_dim = 192, .value_dim = 128, .score_stages = 1},
    {.features = kPlain, .head_dim = 256, .key_tile = 64, .bulk_dq = false},
    {.features = kBiased, .head_dim = 32, .key_stages = 2, .query_stages = 3, .grad_stages = 3},
    {.features = kBiased, .head_dim = 32, .key_tile = 64, .key_stages = 3, .query_stages = 3, .grad_stages = 3, .score_stages = 4},
    {.features = kBiased, .head_dim = 64, .key_stages = 2, .query_stages = 3, .grad_stages = 3},
    {.features = kBiased, .head_dim = 128},
    {.features = kBiased & ~kAnyBias, .head_dim = 256, .key_tile = 64, .bulk_dq = false},
    {.features = kBiased, .head_dim = 256, .key_tile = 64, .bulk_dq = false},
    {.features = kBiased, .head_dim = 256, .key_tile = 64, .bulk_dq = false, .chunk_stages = 12},
    {.features = kFp32, .head_dim = 32, .grad_stages = 1, .score_stages = 1},
    {.features = kFp32, .head_dim = 48, .grad_stages = 1, .score_stages = 1, .bulk_dq = false},
    {.features = kFp32, .head_dim = 64, .grad_stages = 1, .score_stages = 1, .bulk_dq = false},
    {.features = kFp32, .head_dim = 128, .key_tile = 64, .query_stages = 1, .grad_stages = 1, .score_stages = 1, .bulk_dq = false},
    {.features = kFp32, .head_dim = 256, .key_tile = 64, .score_stages = 1, .bulk_dq = false, .chunk_stages = 4},
};
// clang-format on

}  // namespace sdpa_memeff::plan
