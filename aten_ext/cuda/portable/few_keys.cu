// With so few keys a tiled kernel would be mostly padding and set-up, and the call is bound by memory anyway. So each
// warp takes 16 queries of one head and loads 16-byte chunks straight into its operands, with no shared memory. That
// works because a product does not mind the order of its channels, as long as everyone agrees on it.
#include "cuda/portable/few_keys.h"

#include "cuda/prepare/pass.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/bias.cuh"
#include "cuda/tile/dropout.cuh"
#include "cuda/tile/softmax.cuh"

namespace sdpa_memeff::portable {
namespace {

// Eight channels of a row; zeros for one that does not exist.
struct Channels {
  uint32_t pairs[4];

  SDPA_DEVICE static Channels load(const uint16_t* at, bool exists) {
    const uint4 chunk = exists ? __ldg(reinterpret_cast<const uint4*>(at)) : make_uint4(0, 0, 0, 0);
    return {{chunk.x, chunk.y, chunk.z, chunk.w}};
  }
};

template <DType kType, int kKeys>
class FewKeysWarp {
  using Scores = tile::Accumulator<kKeys>;

  // Of 64 channels, lane_row() picks eight; of every 16 keys, the lane has the four that mma asks of it.
  struct Values {
    Channels keys[kKeys / 16][4];
  };

 public:
  SDPA_DEVICE FewKeysWarp(const ForwardParams& params, int batch, int head, int first_query)
      : params_(params),
        problem_(params.problem),
        sequence_(problem_.sequence(batch)),
        batch_(batch),
        head_(head),
        key_head_(head / problem_.group()),
        first_query_(first_query) {}

  SDPA_DEVICE void run() const {
    tile::RowTotal totals[2] = {};
    if (first_query_ < sequence_.queries) {
      Values values = load_values(0);
      Scores scores = multiply_keys();
      add_bias(scores);
      find_visible().select(scores, -INFINITY);
      tile::OnlineSoftmax<kType> softmax;
      softmax.step(scores, 1.f);
      if (problem_.dropout) tile::drop(scores, problem_.dropout, batch_ * problem_.heads + head_, first_query_, 0);
      tile::Operand<kType, kKeys> weights;
      weights.assign(scores);
      totals[0] = softmax.total(0, 1.f), totals[1] = softmax.total(1, 1.f);

      for (int channel = 0; channel < problem_.value_dim; channel += 64) {
        if (channel > 0) values = load_values(channel);
        store_product(weights, values, totals, channel);
      }
    }
    if (params_.logsumexp) store_logsumexp(totals);
  }

 private:
  SDPA_DEVICE int query(int half) const { return first_query_ + tile::lane_row() + 8 * half; }

  SDPA_DEVICE Scores multiply_keys() const {
    const auto* queries = problem_.query.row<uint16_t>(batch_, head_, sequence_.query_start + query(0));
    const auto* keys = problem_.key.row<uint16_t>(batch_, key_head_, sequence_.key_start + tile::lane_row());
    Scores scores;
    scores.clear();
#pragma unroll 2
    for (int first = 0; first < problem_.head_dim; first += 32) {
      const int channel = first + 4 * tile::lane_column();
      const bool inside = channel < problem_.head_dim;
      const auto upper = Channels::load(queries + channel, inside && query(0) < sequence_.queries);
      const auto lower =
          Channels::load(queries + 8 * problem_.query.row_stride + channel, inside && query(1) < sequence_.queries);
#pragma unroll
      for (int key = 0; key < kKeys; key += 8) {
        const auto row = Channels::load(keys + key * problem_.key.row_stride + channel,
                                        inside && key + tile::lane_row() < sequence_.keys);
#pragma unroll
        for (int p = 0; p < 4; p += 2) {
          ptx::mma<kType>(scores.values + key / 2,
                          {upper.pairs[p], lower.pairs[p], upper.pairs[p + 1], lower.pairs[p + 1]}, row.pairs[p],
                          row.pairs[p + 1]);
        }
      }
    }
    return scores;
  }

  // A row of the mask or the bias. Rows past the end repeat the last.
  template <class T>
  SDPA_DEVICE const T* row_of(const ScoreView& view, int half) const {
    return static_cast<const T*>(view.data) +
           view.offset(batch_, head_, smaller(query(half), sequence_.queries - 1), 0);
  }

  SDPA_DEVICE void add_bias(Scores& scores) const {
    const ScoreView& bias = problem_.bias;
    if (!bias) {
      scores.scale(problem_.scale);
    } else if (bias.dtype == DType::f32) {
      tile::add_bias<DType::f32>(scores, problem_.scale, {row_of<float>(bias, 0), row_of<float>(bias, 1)},
                                 bias.key_stride, sequence_.keys);
    } else {
      tile::add_bias<kType>(scores, problem_.scale, {row_of<uint16_t>(bias, 0), row_of<uint16_t>(bias, 1)},
                            bias.key_stride, sequence_.keys);
    }
  }

  SDPA_DEVICE tile::ScoreBits<kKeys> find_visible() const {
    tile::ScoreBits<kKeys> visible;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      visible.keep_range(half, sequence_.keys_seen_by(query(half)), 0);
      if (!problem_.mask) continue;
      const auto* mask = row_of<unsigned char>(problem_.mask, half);
#pragma unroll
      for (int bit = 0; bit < kKeys / 4; ++bit) {
        const int key = bit / 2 * 8 + tile::lane_column() + bit % 2;
        if (key < sequence_.keys && !mask[key * problem_.mask.key_stride]) visible.rows[half] &= ~(1u << bit);
      }
    }
    return visible;
  }

  SDPA_DEVICE Values load_values(int first_channel) const {
    const int channel = first_channel + 8 * tile::lane_row();
    const auto* rows = problem_.value.row<uint16_t>(batch_, key_head_, sequence_.key_start) + channel;
    Values values;
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const int key = i / 2 * 8 + tile::lane_column() + i % 2;
      values.keys[i / 4][i % 4] =
          Channels::load(rows + key * problem_.value.row_stride, channel < problem_.value_dim && key < sequence_.keys);
    }
    return values;
  }

  // Column g of product c is channel 8 g + c, so a lane's two columns of all eight are two whole chunks of a row.
  SDPA_DEVICE void store_product(const tile::Operand<kType, kKeys>& weights, const Values& values,
                                 const tile::RowTotal (&totals)[2], int first_channel) const {
    float sums[8][4] = {};
#pragma unroll
    for (int c = 0; c < 8; ++c) {
#pragma unroll
      for (int block = 0; block < kKeys / 16; ++block) {
        const auto pair = [&](int first) {
          return __byte_perm(values.keys[block][first].pairs[c / 2], values.keys[block][first + 1].pairs[c / 2],
                             c % 2 ? 0x7632 : 0x5410);
        };
        ptx::mma<kType>(sums[c], weights.blocks[0][block], pair(0), pair(2));
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = tile::half_of(i), channel = first_channel + 8 * (tile::lane_column() + i % 2);
      if (query(half) >= sequence_.queries || channel >= problem_.value_dim) continue;
      const float factor = totals[half].inverse() * problem_.dropout.keep_scale;
      tile::Chunk<kType> chunk;
#pragma unroll
      for (int c = 0; c < 8; ++c) chunk.values[c] = sums[c][i] * factor;
      chunk.store(params_.out.row<uint16_t>(batch_, head_, sequence_.query_start + query(half)) + channel);
    }
  }

  SDPA_DEVICE void store_logsumexp(const tile::RowTotal (&totals)[2]) const {
    float* row = params_.logsumexp.row(batch_ * problem_.heads + head_);
    const int half = tile::lane_index() % 4;
    if (half < 2 && query(half) < problem_.queries) {
      row[query(half)] = query(half) < sequence_.queries ? (half ? totals[1] : totals[0]).logsumexp() : INFINITY;
    }
    if (first_query_ > 0) return;
    for (int at = problem_.queries + tile::lane_index(); at < params_.logsumexp.length; at += 32) row[at] = INFINITY;
  }

  const ForwardParams& params_;
  const Problem& problem_;
  const Sequence sequence_;
  const int batch_;
  const int head_;
  const int key_head_;
  const int first_query_;
};

template <DType kType, int kKeys>
__global__ void __launch_bounds__(prepare::kThreads, kKeys == 16 ? 5 : 4)
    few_keys_kernel(const __grid_constant__ ForwardParams params) {
  prepare::begin_pass();
  const Problem& problem = params.problem;
  prepare::Digits digits = prepare::digits_of(prepare::warp_in_grid());
  const int head = digits.take(problem.heads), strip = digits.take(ceil_div(problem.queries, 16));
  const int batch = static_cast<int>(digits.rest);
  if (batch < problem.batch) FewKeysWarp<kType, kKeys>(params, batch, head, 16 * strip).run();
}

template <DType kType>
void launch_few_keys(const ForwardParams& params, const cuda::Context& context) {
  const Problem& problem = params.problem;
  const cuda::Launch shape = prepare::for_warps(int64_t{problem.batch} * problem.heads * ceil_div(problem.queries, 16));
  if (problem.keys <= 16) return cuda::launch_early<few_keys_kernel<kType, 16>>(shape, params, context);
  cuda::launch_early<few_keys_kernel<kType, kFewKeys>>(shape, params, context);
}

}  // namespace

void forward_with_few_keys(const ForwardParams& params, const cuda::Context& context) {
  if (params.problem.dtype == DType::f16) return launch_few_keys<DType::f16>(params, context);
  launch_few_keys<DType::bf16>(params, context);
}

}  // namespace sdpa_memeff::portable
