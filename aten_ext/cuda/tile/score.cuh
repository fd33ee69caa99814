// The score step of every CUDA kernel: from a strip of Q K^T to its scores, and from their gradient back.
#pragma once

#include "core/score_mod.h"
#include "core/visibility.h"
#include "cuda/tile/element.cuh"
#include "cuda/tile/fragment.cuh"

namespace sdpa_memeff::tile {

// Of a thread's two rows: the slope, and how far its first column is from the row's diagonal.
struct Alibi {
  float slopes[2];
  int distances[2];

  // `columns` is where the strip starts. With kTransposed the rows are keys.
  template <bool kTransposed>
  SDPA_DEVICE static Alibi of(const ScoreMod& mod, const Sequence& sequence, int batch, const int (&heads)[2],
                              const int (&rows)[2], int columns) {
    const int shift = sequence.keys - sequence.queries;
    const int column = columns + fresh_lane_index() % 4 * 2 + (kTransposed ? shift : -shift);
    return {{mod.alibi.at(batch, heads[0]), mod.alibi.at(batch, heads[1])}, {column - rows[0], column - rows[1]}};
  }

  SDPA_DEVICE Alibi further(int columns) const {
    return {{slopes[0], slopes[1]}, {distances[0] + columns, distances[1] + columns}};
  }
};

// A cap's derivative at each score. Beside 16-bit inputs fp16 is as fine as dS will be, and takes half the registers.
template <DType kType, int kColumns>
class CapDerivative {
 public:
  SDPA_DEVICE void set_pair(int i, float first, float second) {
    if constexpr (kType == DType::f32) {
      words_[i] = __float_as_uint(first);
      words_[i + 1] = __float_as_uint(second);
    } else {
      words_[i / 2] = ptx::pack<DType::f16>(first, second);
    }
  }

  // Takes dS, which is the bias's gradient, or a factor of it, to what dQ and dK are sums of.
  SDPA_DEVICE void apply(Accumulator<kColumns>& strip, const ScoreMod& mod) const {
    if (mod.is_linear()) return;
#pragma unroll
    for (int i = 0; i < strip.kCount; i += 2) {
      const float2 factors = pair(i);
      strip[i] *= factors.x;
      strip[i + 1] *= factors.y;
    }
  }

 private:
  SDPA_DEVICE float2 pair(int i) const {
    if constexpr (kType == DType::f32) {
      return make_float2(__uint_as_float(words_[i]), __uint_as_float(words_[i + 1]));
    } else {
      return ptx::unpack<DType::f16>(words_[i / 2]);
    }
  }

  uint32_t words_[kColumns * size_of(kType) / 8] = {};
};

// The kernels differ only in where things lie. If `biased`, read_bias(use) calls use(i, bias) once for each element i;
// find_alibi() gives an Alibi. A forward pass drops the result, and pays nothing for it.
template <DType kType, int kColumns, class ReadBias, class FindAlibi>
SDPA_DEVICE CapDerivative<kType, kColumns> to_scores(Accumulator<kColumns>& strip, const ScoreMod& mod, bool biased,
                                                     ReadBias read_bias, FindAlibi find_alibi) {
  CapDerivative<kType, kColumns> derivative;
  if (!mod.is_linear()) {
    const float factor = mod.tanh_factor();
#pragma unroll
    for (int i = 0; i < strip.kCount; ++i) {
      strip[i] = kType == DType::f32 ? tanhf(strip[i] * factor) : ptx::tanh(strip[i] * factor);
      if (i % 2) derivative.set_pair(i - 1, mod.derivative(strip[i - 1]), mod.derivative(strip[i]));
    }
  }

  if (biased) {
    read_bias([&](int i, float bias) { strip[i] = mod.score(strip[i], bias); });
  } else {
#pragma unroll
    for (int i = 0; i < strip.kCount; ++i) strip[i] = mod.score(strip[i]);
  }

  if (mod.alibi) {
    const Alibi alibi = find_alibi();
#pragma unroll
    for (int i = 0; i < strip.kCount; ++i) {
      const float distance = static_cast<float>(alibi.distances[half_of(i)]) + column_of(i);
      strip[i] = mod.with_alibi(strip[i], alibi.slopes[half_of(i)], distance);
    }
  }
  return derivative;
}

// A read_bias for a bias that is in registers already.
template <int kColumns>
SDPA_DEVICE auto reader_of(const Accumulator<kColumns>& bias) {
  return [&bias](auto use) {
#pragma unroll
    for (int i = 0; i < Accumulator<kColumns>::kCount; ++i) use(i, bias[i]);
  };
}

// Reads the bias of one 16x16 block from 16-bit pairs, as ldmatrix delivers them.
template <DType kBiasType, class Use>
SDPA_DEVICE void read_bias_block(int block, const uint32_t (&pairs)[4], Use use) {
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const float2 bias = ptx::unpack<kBiasType>(pairs[pair]);
    use(8 * block + 2 * pair, bias.x);
    use(8 * block + 2 * pair + 1, bias.y);
  }
}

}  // namespace sdpa_memeff::tile
