// From Q * transpose(K) to scores: the scale, the bias, and everything that hides a key.
#pragma once

#include "cuda/portable/thread.cuh"
#include "cuda/portable/walk.cuh"
#include "cuda/tile/bits.cuh"
#include "cuda/tile/score.cuh"
#include "cuda/tile/store.cuh"

namespace sdpa_memeff::portable {

// Where a thread's scores lie. Rows are queries and columns keys, or the reverse in a transposed kernel.
struct Strip {
  int batch;
  Sequence sequence;
  Range block_rows;  // Not empty, and inside the sequence.
  int upper_row;     // Of the thread, in the block.
  int heads[2];      // Of the thread's two rows. One that does not exist stands in for one that does.
  int rows[2];

  template <bool kTransposed>
  SDPA_DEVICE tile::Alibi alibi(const ScoreMod& mod, int first_column) const {
    return tile::Alibi::of<kTransposed>(mod, sequence, batch, heads, rows, first_column);
  }
};

// One strip of one tile.
template <class C>
class ScoreTile {
 public:
  using Scores = tile::Accumulator<C::kColumns>;
  using CapDerivative = tile::CapDerivative<C::kType, C::kColumns>;

  template <class Index>
  SDPA_DEVICE static bool is_biased(const Problem& problem, const Visit<Index>& visit) {
    return C::has(plan::feature::bias) && problem.bias && (visit.partial || problem.mask);
  }

  ScoreTile() = default;

  // Comes before the product, which then hides the wait for the mask's bits and for the bias.
  template <class Index>
  SDPA_DEVICE ScoreTile(const Scoring& scoring, const Strip& strip, int column_tile, const Visit<Index>& visit)
      : first_column_(column_tile * C::kColumns),
        masked_(visit.partial && scoring.problem.mask),
        biased_(is_biased(scoring.problem, visit)),
        on_edge_(visit.on_edge) {
    if (!C::kTransposed && biased_ && scoring.aligned_bias) prefetch_bias(scoring, strip);
    if (!masked_) return;
    const int row_tile = strip.block_rows.begin / C::kRows;
    const int64_t index = C::kTransposed ? scoring.summary.index(strip.batch, strip.heads[0], column_tile, row_tile)
                                         : scoring.summary.index(strip.batch, strip.heads[0], row_tile, column_tile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      visible_.keep_summary(half, scoring.summary.bits + index * C::kRows * 4, strip.rows[half] % C::kRows);
    }
  }

  // Afterwards Scoring::late_scale times each element is its score, which is -inf where the key is hidden.
  SDPA_DEVICE CapDerivative finish(Scores& scores, const Scoring& scoring, const Strip& strip) {
    return finish(scores, scoring, strip, [&](auto use) { read_bias(scoring, strip, use); });
  }

  template <class ReadBias>
  SDPA_DEVICE CapDerivative finish(Scores& scores, const Scoring& scoring, const Strip& strip, ReadBias read_bias) {
    const Problem& problem = scoring.problem;
    CapDerivative derivative;
    if (C::kType == DType::f32 || (C::has(plan::feature::general_score) && scoring.scales_early)) {
      derivative = tile::to_scores<C::kType>(scores, problem.score, biased_, read_bias,
                                             [&] { return strip.alibi<C::kTransposed>(problem.score, first_column_); });
    }
    if (on_edge_) hide_by_position(problem, strip);
    if (on_edge_ || masked_) visible_.select(scores, -INFINITY);
    return derivative;
  }

  // From global memory.
  template <class Use>
  SDPA_DEVICE void read_bias(const Scoring& scoring, const Strip& strip, Use use) const {
    if constexpr (C::kType != DType::f32) {
      if (scoring.problem.bias.dtype != DType::f32) return read_bias_of<C::kType>(scoring, strip, use);
    }
    read_bias_of<DType::f32>(scoring, strip, use);
  }

 private:
  SDPA_DEVICE void hide_by_position(const Problem& problem, const Strip& strip) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = strip.rows[half];
      if constexpr (C::kTransposed) {  // A key that does not exist must add nothing to dQ.
        const bool exists = strip.block_rows.begin + strip.upper_row + 8 * half < strip.block_rows.end;
        visible_.keep_range(half, exists ? strip.sequence.queries_seeing(row) : Range{0, 0}, first_column_);
      } else {
        visible_.keep_range(half, problem.keys_seen_by(strip.sequence, strip.batch, row), first_column_);
      }
    }
    if (C::kTransposed && problem.ranges) {
      visible_.keep_ranges_of_columns(problem.ranges, strip.batch, first_column_, strip.sequence.queries,
                                      strip.block_rows.begin + strip.upper_row / 16 * 16);
    }
  }

  template <DType kBiasType>
  SDPA_DEVICE const tile::Element<kBiasType>* bias_row(const ScoreView& bias, const Strip& strip, int half) const {
    const int query = C::kTransposed ? first_column_ : strip.rows[half];
    const int key = C::kTransposed ? strip.rows[half] : first_column_;
    return static_cast<const tile::Element<kBiasType>*>(bias.data) +
           bias.offset(strip.batch, strip.heads[half], query, key);
  }

  // The lanes of a quad take the sectors of its two rows in turn.
  SDPA_DEVICE void prefetch_bias(const Scoring& scoring, const Strip& strip) const {
    constexpr int kSector = 32 / size_of(C::kType);
    const int last = strip.sequence.keys - 1 - first_column_, first = tile::fresh_lane_index() % 4 * kSector;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto* row = bias_row<C::kType>(scoring.problem.bias, strip, half);
#pragma unroll
      for (int past = 0; past < C::kColumns; past += 4 * kSector) ptx::prefetch(row + smaller(first + past, last));
    }
  }

  template <DType kBiasType, class Use>
  SDPA_DEVICE void read_bias_of(const Scoring& scoring, const Strip& strip, Use use) const {
    const ScoreView& bias = scoring.problem.bias;
    const tile::Element<kBiasType>* const rows[2] = {bias_row<kBiasType>(bias, strip, 0),
                                                     bias_row<kBiasType>(bias, strip, 1)};
    const int columns = (C::kTransposed ? strip.sequence.queries : strip.sequence.keys) - first_column_;
    if constexpr (kBiasType != DType::f32 && !C::kTransposed) {
      if (scoring.aligned_bias && columns >= C::kColumns) return read_aligned_bias(rows, use);
    }
    const auto read = [&](int64_t stride) {
      const int first = tile::fresh_lane_index() % 4 * 2, left = columns - first;
      const tile::Element<kBiasType>* at[2] = {rows[0] + first * stride, rows[1] + first * stride};
#pragma unroll
      for (int i = 0; i < Scores::kCount; ++i) {
        use(i, tile::column_of(i) < left ? tile::load_element<kBiasType>(at[tile::half_of(i)]) : 0.f);
        at[tile::half_of(i)] += (i % 2 ? 7 : 1) * stride;
      }
    };
    if (!C::kTransposed && kBiasType == DType::f32 && bias.key_stride == 1) return read(1);
    read(C::kTransposed ? bias.query_stride : bias.key_stride);
  }

  // Each lane loads 16 bytes of a row, and its quad trades them for pairs.
  template <class Use>
  SDPA_DEVICE void read_aligned_bias(const uint16_t* const (&rows)[2], Use use) const {
#pragma unroll
    for (int first = 0; first < C::kColumns; first += 32) {
      uint32_t pairs[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 chunk = __ldg(reinterpret_cast<const uint4*>(rows[half] + first + 4 * tile::lane_column()));
        uint32_t words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
        tile::transpose_quad(words);
#pragma unroll
        for (int w = 0; w < 4; ++w) pairs[w / 2][w % 2 * 2 + half] = words[w];
      }
      tile::read_bias_block<C::kType>(first / 16, pairs[0], use);
      tile::read_bias_block<C::kType>(first / 16 + 1, pairs[1], use);
    }
  }

  int first_column_;
  bool masked_;
  bool biased_;
  bool on_edge_;
  tile::ScoreBits<C::kColumns> visible_;
};

}  // namespace sdpa_memeff::portable
