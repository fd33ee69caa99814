// Every number in the planner that comes from measurements. `tools/benchmark tune` rewrites the values: keep one a
// line. None can make a result wrong. Other GPUs use the same ones.
#pragma once

namespace sdpa_memeff::plan {

// clang-format off
struct Tuning {
  // ---- Unmasked 16-bit inference that stays with cuDNN: from so many keys, to so many at heads wider than so much.
  double cudnn_fewest_keys = 65;
  double cudnn_keys = 128;
  double cudnn_channels = 80;
  double cudnn_keys_wide = 768;
  double cudnn_channels_wide = 128;

  // ---- Which kernel. Readers are strips of queries that share K and V; steps are of 16 keys, on a multiprocessor.
  double fp32_portable_readers = 2;  // Up to so many, an fp32 call stays in the portable family.
  double decode_keys = 32;  // Up to each of these five, the decoding kernel is the faster.
  double decode_readers_fp32 = 4;
  double decode_steps = 16;
  double decode_steps_fp32 = 32;
  double decode_steps_wide_fp32 = 64;
  double short_backward_blocks = 3;  // On Hopper, so many of its 16-bit blocks must fit a multiprocessor.

  // ---- Hopper's forward variants, in microseconds of a block on a full GPU.
  struct Cost {
    double tile_us;  // For a tile of keys; if chunked, at 256 channels.
    double item_us;  // To start and finish an item.
  } forward_costs[31] = {
      {0.86, 1.9},  // 0: plain, d=32, 192 x 128
      {1.08, 1.9},  // 1: plain, d=48, 192 x 128
      {0.82, 0.8},  // 2: plain, d=64, 64 x 64
      {0.99, 1.8},  // 3: plain, d=64, 128 x 128
      {1.18, 2.0},  // 4: plain, d=64, 192 x 128
      {1.11, 1.6},  // 5: plain, d=80, 128 x 128
      {1.24, 1.6},  // 6: plain, d=96, 128 x 128
      {0.89, 2.1},  // 7: plain, d=128, 64 x 64
      {1.35, 1.8},  // 8: plain, d=128, 128 x 128
      {1.45, 2.6},  // 9: plain, d=160, 128 x 112
      {1.59, 2.9},  // 10: plain, d=192/128, 128 x 128
      {1.69, 2.8},  // 11: plain, d=192, 128 x 112
      {1.53, 3.8},  // 12: plain, d=256, 128 x 80
      {1.15, 5.3},  // 13: plain, d=512/256, 128 x 32
      {1.48, 1.6},  // 14: biased, d=32, 192 x 128
      {0.99, 1.5},  // 15: biased, d=64, 64 x 64
      {1.34, 1.8},  // 16: biased, d=64, 128 x 128
      {1.71, 2.1},  // 17: biased, d=64, 192 x 128
      {1.08, 2.1},  // 18: biased, d=80, 192 x 64
      {1.02, 1.5},  // 19: biased, d=128, 64 x 64
      {1.53, 3.2},  // 20: biased, d=128, 128 x 128
      {1.48, 3.4},  // 21: biased, d=256, 128 x 64
      {4.1, 1.9},  // 22: biased, chunked, 128 x 96
      {1.08, 1.1},  // 23: fp32, d=32, 128 x 64
      {1.38, 2.2},  // 24: fp32, d=32, 192 x 64
      {1.24, 1.5},  // 25: fp32, d=48, 128 x 64
      {1.45, 1.9},  // 26: fp32, d=64, 128 x 64
      {1.85, 3.5},  // 27: fp32, d=96, 128 x 64
      {2.33, 4.0},  // 28: fp32, d=128, 128 x 64
      {4.43, 1.5},  // 29: fp32, chunked, 128 x 64
      {1.95, 4.0},  // 30: latent, d=576/512, 64 x 64
  };
  double dropout_us = 0.9;  // For 128 x 128 scores.
  double merge_us = 6;  // For the pass after split-K.
  double softmax_chunks = 3;  // A chunked tile's softmax takes as long as so many chunks.
  double absent_block_share = 0.4;  // Of the time that a missing co-resident block would take.

  // ---- Hopper's backward variants.
  double softmax_channels = 96;  // A score's softmax takes as long as so many channels of its products.
  double biased_softmax_channels = 144;
  double wide_form_cost = 1.43;  // Of 64 keys a tile, which load and add more for each score.

  // ---- dQ.
  double block_sum_keys = 512;  // The most for DqMode::block_sum.
  double block_sum_kib = 96;
  double block_sum_kib_beside_bias = 64;  // A stored bias gradient crowds the cache.
  double block_sum_idle_share = 0.25;  // Of the rounds, that blocks may spend idle.
  double uneven_idle_rounds = 0.35;  // What they do spend when items are uneven.
  double fused_visitors = 20;  // The most key tiles to visit one query tile, for DqMode::fused.
  double fused_visitors_wide = 32;
  double fused_visitors_exposed = 5;  // Where nothing hides the price of a visit.
  double visitors_per_long_visit = 4;  // That one visit of a wide head keeps apart.
  double ordered_visits_apart = 5;  // Between the starts of an ordered sum's neighbouring items.

  // ---- Splits and schedules on Hopper.
  double item_rows = 256;  // A further item in a block takes as long as so many keys, or queries.
  double split_gain = 0.05;  // The least that more splits must save.
  // Of shared data in a section. The L2 cache keeps a copy in each half of the chip, as much again passes through it,
  // and the next section starts before this one has ended.
  double section_mib = 4;
  double last_section_mib = 24;
  double long_slot_tiles = 8;
  double drift_rounds = 8;  // From so many on, even equal items are taken from a counter.
  double contended_visits = 32;  // Likewise from so many of a block, in case another stream holds a multiprocessor.

  // ---- Decoding over uneven keys, with splits for each sequence.
  double ragged_us = 40;  // From so long a block on, if all its keys were visible, they repay the pass that lists them.
  double ragged_waves = 1.4;  // Of blocks, that the keys are dealt among.
  double ragged_steps = 4;  // The fewest for each warp of the decoding kernel in a split.

  // ---- Summaries of a bias. An effort is the time for a score, where a 16-bit forward pass at head dim 64 has 1.
  double fp32_effort = 3;
  double backward_effort = 3;
  double summary_effort_per_byte = 1.5;  // The least that a pass must spend on a byte of the bias.
  double summary_scores = 524288;  // The fewest, times the effort, for each multiprocessor.
  double summary_scores_per_head = 2097152;  // A matrix for each head is seldom a mask.
  double forward_scores_per_row = 100;  // Reading a row of Q or K takes as long as so many scores.
  double backward_scores_per_row = 40;
  double portable_summary_readers = 8;  // The fewest rows of scores for each row of the bias.
  double portable_summary_keys = 256;
  double portable_summary_scores = 262144;  // As summary_scores, for kernels that take twice as long.

  // ---- The portable kernels.
  double tiles_per_split = 4;  // The fewest that repay a block's start and its partial sums.
  double short_backward_warps = 12;  // That a multiprocessor surely holds at once.
  double decode_steps_per_warp = 8;  // Longer walks get more warps, since a mask may make them uneven.
  double decode_bytes_per_us = 23000;  // For each multiprocessor.
  double decode_step_us = 1.2;  // With the memory to itself.
  double decode_step_us_fp32 = 3;
  double decode_wave_us = 2;
  double decode_merge_us = 2.5;
  double decode_straggle = 0.25;  // The share of its time by which a masked walk outlasts the others.
};
// clang-format on

inline constexpr Tuning kTuningH100;

}  // namespace sdpa_memeff::plan
