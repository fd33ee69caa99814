// The Hopper kernels that get built. The build makes one file of each row, so keep a row to one line.
//
// A 16-bit row serves fp16 and bf16. Tiles are padded with zeros, so a call runs on any row that is wide enough.
#pragma once

#include "core/host_device.h"

namespace sdpa_memeff::plan {

// How a kernel turns products into scores.
enum class Scores {
  plain,   // 16-bit inputs, a positive scale and no bias.
  biased,  // 16-bit inputs, any scale, and a bias.
  fp32,    // Inputs in pieces, any scale, and a bias.
};

// Microseconds that a block takes on a full H100, fitted to the times of every variant on thousands of random calls.
struct Pace {
  double tile;  // Of keys. If streamed, at 256 channels.
  double item;  // To start and finish one.
};

struct ForwardVariant {
  Scores scores;
  int head_dim;
  int value_dim = head_dim;  // A wider V is done in slices, each of which recomputes the scores.
  int warpgroups = 2;        // Each takes 64 queries.
  int key_tile = 128;        // At most 128.
  int query_stages = 2;      // A second stage lets the next item's Q arrive early.
  int stages = 2;            // Of K. In fp32, of quick pieces.
  int value_stages = stages;
  int bias_stages = stages;
  // Q and K pass through in chunks of head_dim channels, so any head dim fits; V follows through K's buffers.
  bool streamed = false;
  int blocks = 1;  // On one multiprocessor.
  Pace pace;

  constexpr int query_tile() const { return 64 * warpgroups; }
  // An fp32 Q is split by the warps that use it, and stays in their registers. That spares the pass over it, and half
  // of what the scores would read from shared memory.
  constexpr bool splits_queries() const { return scores == Scores::fp32 && head_dim <= 64 && !streamed; }
  // The output can leave through Q's buffer, by TMA, while the next item runs from the other.
  constexpr bool can_stage_output() const { return scores != Scores::fp32 && query_stages > 1 && !streamed; }
};

// clang-format off
inline constexpr ForwardVariant kForwardVariants[] = {
    {.scores = Scores::plain, .head_dim = 32, .warpgroups = 3, .stages = 4, .pace = {0.86, 1.9}},
    {.scores = Scores::plain, .head_dim = 48, .warpgroups = 3, .stages = 4, .pace = {1.08, 1.9}},
    {.scores = Scores::plain, .head_dim = 64, .warpgroups = 1, .key_tile = 64, .stages = 3, .blocks = 3, .pace = {0.82, 0.8}},
    {.scores = Scores::plain, .head_dim = 64, .stages = 4, .pace = {0.99, 1.8}},
    {.scores = Scores::plain, .head_dim = 64, .warpgroups = 3, .stages = 4, .pace = {1.18, 2.0}},
    {.scores = Scores::plain, .head_dim = 80, .value_stages = 3, .pace = {1.11, 1.6}},
    {.scores = Scores::plain, .head_dim = 96, .value_stages = 3, .pace = {1.24, 1.6}},
    {.scores = Scores::plain, .head_dim = 128, .warpgroups = 1, .key_tile = 64, .query_stages = 1, .stages = 3, .blocks = 2, .pace = {0.89, 2.1}},
    {.scores = Scores::plain, .head_dim = 128, .value_stages = 3, .pace = {1.35, 1.8}},
    {.scores = Scores::plain, .head_dim = 160, .key_tile = 112, .query_stages = 1, .pace = {1.45, 2.6}},
    {.scores = Scores::plain, .head_dim = 192, .value_dim = 128, .query_stages = 1, .pace = {1.59, 2.9}},
    {.scores = Scores::plain, .head_dim = 192, .key_tile = 112, .query_stages = 1, .pace = {1.69, 2.8}},
    {.scores = Scores::plain, .head_dim = 256, .key_tile = 80, .query_stages = 1, .pace = {1.53, 3.8}},
    {.scores = Scores::plain, .head_dim = 512, .value_dim = 256, .key_tile = 32, .query_stages = 1, .pace = {1.15, 5.3}},
    {.scores = Scores::biased, .head_dim = 32, .warpgroups = 3, .pace = {1.48, 1.6}},
    {.scores = Scores::biased, .head_dim = 64, .warpgroups = 1, .key_tile = 64, .blocks = 3, .pace = {0.99, 1.5}},
    {.scores = Scores::biased, .head_dim = 64, .stages = 3, .pace = {1.34, 1.8}},
    {.scores = Scores::biased, .head_dim = 64, .warpgroups = 3, .pace = {1.71, 2.1}},
    {.scores = Scores::biased, .head_dim = 80, .warpgroups = 3, .key_tile = 64, .value_stages = 3, .pace = {1.08, 2.1}},
    {.scores = Scores::biased, .head_dim = 128, .warpgroups = 1, .key_tile = 64, .query_stages = 1, .blocks = 2, .pace = {1.02, 1.5}},
    {.scores = Scores::biased, .head_dim = 128, .query_stages = 1, .pace = {1.53, 3.2}},
    {.scores = Scores::biased, .head_dim = 256, .key_tile = 64, .query_stages = 1, .pace = {1.48, 3.4}},
    {.scores = Scores::biased, .head_dim = 64, .value_dim = 256, .key_tile = 96, .query_stages = 6, .stages = 8, .bias_stages = 1, .streamed = true, .pace = {4.1, 1.9}},
    {.scores = Scores::fp32, .head_dim = 32, .key_tile = 64, .query_stages = 1, .stages = 4, .bias_stages = 2, .pace = {1.08, 1.1}},
    {.scores = Scores::fp32, .head_dim = 32, .warpgroups = 3, .key_tile = 64, .query_stages = 1, .stages = 3, .bias_stages = 2, .pace = {1.38, 2.2}},
    {.scores = Scores::fp32, .head_dim = 48, .key_tile = 64, .query_stages = 1, .stages = 4, .bias_stages = 2, .pace = {1.24, 1.5}},
    {.scores = Scores::fp32, .head_dim = 64, .key_tile = 64, .query_stages = 1, .stages = 4, .bias_stages = 2, .pace = {1.45, 1.9}},
    {.scores = Scores::fp32, .head_dim = 96, .key_tile = 64, .query_stages = 1, .bias_stages = 1, .pace = {1.85, 3.5}},
    {.scores = Scores::fp32, .head_dim = 128, .key_tile = 64, .query_stages = 1, .bias_stages = 1, .pace = {2.33, 4.0}},
    {.scores = Scores::fp32, .head_dim = 64, .value_dim = 256, .key_tile = 64, .query_stages = 4, .stages = 4, .bias_stages = 1, .streamed = true, .pace = {4.43, 1.5}},
};
// clang-format on

// Two warpgroups share a block. With 128 keys a tile, each takes 64 of them; past 128 channels, it has registers for
// only half of the queries' scores at a time. The widest heads leave room for only 64 keys a block, and short sequences
// have no more; in that wide form each warpgroup takes half of the queries for the scores, and half of the channels
// after that.
struct BackwardVariant {
  Scores scores;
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

  constexpr bool streamed() const { return chunk_stages > 0; }
  // The bias and its gradient pass through shared memory. The other variants read and write them from registers.
  constexpr bool stages_bias() const { return scores == Scores::biased && !streamed(); }
  // Blocks can hand a sum for dQ on to each other. The passes that this spares cost too little with narrow heads.
  constexpr bool can_relay() const { return bulk_dq && head_dim > 32; }
  // No fewer than the warpgroups hold of dQ, padding included.
  constexpr int dq_channels() const { return round_up(head_dim, head_dim > 128 ? 128 : head_dim > 32 ? 64 : 32); }
};

// clang-format off
inline constexpr BackwardVariant kBackwardVariants[] = {
    {.scores = Scores::plain, .head_dim = 32, .query_tile = 128, .key_stages = 2},
    {.scores = Scores::plain, .head_dim = 48, .query_tile = 128, .key_stages = 2},
    {.scores = Scores::plain, .head_dim = 64, .query_tile = 128, .key_stages = 2},
    {.scores = Scores::plain, .head_dim = 80},
    {.scores = Scores::plain, .head_dim = 96},
    {.scores = Scores::plain, .head_dim = 128},
    {.scores = Scores::plain, .head_dim = 192, .value_dim = 128, .score_stages = 1},
    {.scores = Scores::plain, .head_dim = 256, .key_tile = 64, .score_stages = 4, .bulk_dq = false},
    {.scores = Scores::biased, .head_dim = 32, .key_stages = 2, .query_stages = 3, .grad_stages = 3},
    {.scores = Scores::biased, .head_dim = 32, .key_tile = 64, .key_stages = 3, .query_stages = 3, .grad_stages = 3, .score_stages = 4},
    {.scores = Scores::biased, .head_dim = 64, .key_stages = 2, .query_stages = 3, .grad_stages = 3},
    {.scores = Scores::biased, .head_dim = 128},
    {.scores = Scores::biased, .head_dim = 256, .key_tile = 64, .bulk_dq = false},
    {.scores = Scores::biased, .head_dim = 256, .key_tile = 64, .bulk_dq = false, .chunk_stages = 12},
    {.scores = Scores::fp32, .head_dim = 32, .grad_stages = 1, .score_stages = 1},
    {.scores = Scores::fp32, .head_dim = 48, .grad_stages = 1, .score_stages = 1, .bulk_dq = false},
    {.scores = Scores::fp32, .head_dim = 64, .grad_stages = 1, .score_stages = 1, .bulk_dq = false},
    {.scores = Scores::fp32, .head_dim = 128, .key_tile = 64, .query_stages = 1, .grad_stages = 1, .score_stages = 1, .bulk_dq = false},
    {.scores = Scores::fp32, .head_dim = 256, .key_tile = 64, .score_stages = 1, .bulk_dq = false, .chunk_stages = 4},
};
// clang-format on

}  // namespace sdpa_memeff::plan
