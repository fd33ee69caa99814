#include "cpu/score_tile.h"

namespace sdpa_memeff::cpu {
namespace {

int distinct_rows(const ScoreView& view, const Rows& queries) { return view.query_stride ? queries.count : 1; }

// A tile's keys start on a word, and the bits past the mask's last key are zeros.
const uint32_t* mask_words(const ScoreView& mask, const Rows& queries, int row, const Rows& keys) {
  static_assert(kKeyTile % 32 == 0, "a tile of keys must be whole words of a mask of bits");
  return static_cast<const uint32_t*>(score_address(mask, queries, row, keys.first / 32));
}

const uint8_t* mask_bytes(const ScoreView& mask, const Rows& queries, int row, const Rows& keys) {
  return static_cast<const uint8_t*>(score_address(mask, queries, row, keys.first));
}

int count_visible(const uint32_t* words, int count) {
  int visible = 0;
  for (int word = 0; word < ceil_div(count, 32); ++word) visible += std::popcount(words[word]);
  return visible;
}

int count_visible(const uint8_t* mask, int64_t stride, int count) {
  int visible = 0;
  if (stride == 1) {  // Apart, so that it is vectorised.
    for (int i = 0; i < count; ++i) visible += mask[i] != 0;
  } else {
    for (int i = 0; i < count; ++i) visible += mask[i * stride] != 0;
  }
  return visible;
}

}  // namespace

ScoreTile::ScoreTile(const Problem& problem)
    : problem_(problem),
      scaled_query_(kQueryTile, problem.head_dim),
      key_(kKeyTile, problem.head_dim),
      key_transposed_(problem.head_dim, kKeyPitch),
      scores_(kQueryTile, kKeyPitch),
      derivatives_(problem.score.is_linear() ? 0 : kQueryTile, kKeyPitch),
      bias_row_(1, kKeyPitch),
      draws_(problem.dropout ? kQueryTile : 0, kKeyPitch) {}

// By the band and the ranges. It begins no later than it ends, within the tile.
Range ScoreTile::visible_columns(const Sequence& sequence, const Rows& queries, int row, const Rows& keys) const {
  const Range seen = problem_.keys_seen_by(sequence, queries.batch, queries.first + row) & keys.range();
  return seen.is_empty() ? Range{0, 0} : Range{seen.begin - keys.first, seen.end - keys.first};
}

ScoreTile::Coverage ScoreTile::mask_coverage(const Rows& queries, const Rows& keys) const {
  const ScoreView& mask = problem_.mask;
  if (!mask) return Coverage::full;
  bool any_visible = false, any_hidden = false;
  for (int row = 0; row < distinct_rows(mask, queries); ++row) {
    const int visible = mask.dtype == DType::bits
                            ? count_visible(mask_words(mask, queries, row, keys), keys.count)
                            : count_visible(mask_bytes(mask, queries, row, keys), mask.key_stride, keys.count);
    any_visible |= visible > 0;
    any_hidden |= visible < keys.count;
    if (any_visible && any_hidden) return Coverage::partial;
  }
  return any_visible ? Coverage::full : Coverage::empty;
}

void ScoreTile::apply_mask(const Rows& queries, int row, const Rows& keys) const {
  const ScoreView& mask = problem_.mask;
  if (mask.dtype == DType::bits) {
    simd_.hide_by_bits(scores_[row], mask_words(mask, queries, row, keys), keys.padded);
  } else {
    simd_.hide(scores_[row], mask_bytes(mask, queries, row, keys), mask.key_stride, keys.count);
  }
}

const float* ScoreTile::bias_row(const Rows& queries, int row, const Rows& keys) const {
  const ScoreView& bias = problem_.bias;
  const void* entries = score_address(bias, queries, row, keys.first);
  if (bias.dtype == DType::f32 && bias.key_stride == 1) return static_cast<const float*>(entries);
  simd_.widen(bias.dtype, entries, bias.key_stride, bias_row_[0], keys.count, 1.f);
  return bias_row_[0];
}

bool ScoreTile::bias_hides_all(const Rows& queries, const Rows& keys) const {
  if (!problem_.bias) return false;
  for (int row = 0; row < distinct_rows(problem_.bias, queries); ++row) {
    const float* bias = bias_row(queries, row, keys);
    if (std::count(bias, bias + keys.count, -INFINITY) < keys.count) return false;
  }
  return true;
}

bool ScoreTile::compute(const Sequence& sequence, const Rows& queries, const Rows& keys) {
  int blind_rows = 0;
  while (blind_rows < queries.count && visible_columns(sequence, queries, blind_rows, keys).is_empty()) ++blind_rows;
  if (blind_rows == queries.count) return false;
  const Coverage coverage = mask_coverage(queries, keys);
  if (coverage == Coverage::empty || bias_hides_all(queries, keys)) return false;

  if (keys != loaded_keys_) {
    load_keys(problem_, problem_.key, keys, key_);
    transpose(key_, key_transposed_, keys.padded, problem_.head_dim);
    loaded_keys_ = keys;
  }
  load_rows(problem_.query, problem_.dtype, queries, scaled_query_, problem_.score.scale);
  multiply(scaled_query_, key_transposed_, scores_,
           {.rows = queries.padded,
            .columns = keys.padded,
            .depth = problem_.head_dim,
            .batch_invariant = problem_.batch_invariant});

  for (int row = 0; row < queries.count; ++row) {
    float* scores = scores_[row];
    simd_.to_scores(scores, keys.count, problem_.score, problem_.bias ? bias_row(queries, row, keys) : nullptr,
                    problem_.score.is_linear() ? nullptr : derivatives_[row]);
    if (const HeadView& slopes = problem_.score.alibi) {
      const int diagonal = queries.first + row + sequence.keys - sequence.queries;
      simd_.add_alibi(scores, keys.count, slopes.at(queries.batch, queries.head), diagonal - keys.first);
    }
    if (coverage == Coverage::partial) apply_mask(queries, row, keys);
    const auto [begin, end] = visible_columns(sequence, queries, row, keys);
    std::fill(scores, scores + begin, -INFINITY);
    std::fill(scores + end, scores + keys.padded, -INFINITY);
  }
  std::fill(scores_[queries.count], scores_[queries.padded], 0.f);
  return true;
}

const Matrix<float>& ScoreTile::chain(const Matrix<float>& grad_scores, const Rows& queries, const Rows& keys) const {
  if (problem_.score.is_linear()) return grad_scores;
  for (int row = 0; row < queries.padded; ++row) {
    const int count = row < queries.count ? keys.count : 0;
    std::transform(derivatives_[row], derivatives_[row] + count, grad_scores[row], derivatives_[row],
                   std::multiplies());
    std::fill(derivatives_[row] + count, derivatives_[row] + keys.padded, 0.f);
  }
  return derivatives_;
}

void ScoreTile::draw(const Rows& queries, const Rows& keys) {
  if (!problem_.dropout) return;
  simd_.draw(DropoutStream(problem_.dropout), static_cast<uint32_t>(batch_head(problem_, queries)), queries.first,
             queries.count, keys.first, keys.padded, draws_[0]);
}

void ScoreTile::drop(float* values, int row, int width) const {
  if (problem_.dropout) simd_.drop(values, draws_[row], width, problem_.dropout.threshold);
}

}  // namespace sdpa_memeff::cpu
