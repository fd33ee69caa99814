// The score step of every CUDA kernel: from a strip of Q K^T to its scores, and from their gradient back.
#pragma once

#include "core/score_mod.h"
#include "cuda/tile/element.cuh"
#include "cuda/tile/fragment.cuh"

namespace sdpa_memeff::tile {

template <int kColumns>
SDPA_DEVICE void to_scores(Accumulator<kColumns>& strip, const ScoreMod& mod) {
#pragma unroll
  for (int i = 0; i < strip.kCount; ++i) strip[i] = mod.score(strip[i]);
}

// The kernels differ only in where their bias lies: read_bias(use) calls use(i, bias) once for each element i.
template <int kColumns, class ReadBias>
SDPA_DEVICE void to_scores(Accumulator<kColumns>& strip, const ScoreMod& mod, ReadBias read_bias) {
  read_bias([&](int i, float bias) { strip[i] = mod.score(strip[i], bias); });
}

template <int kColumns>
SDPA_DEVICE void to_scores(Accumulator<kColumns>& strip, const ScoreMod& mod, const Accumulator<kColumns>& bias) {
#pragma unroll
  for (int i = 0; i < strip.kCount; ++i) strip[i] = mod.score(strip[i], bias[i]);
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

// A backward pass takes these from the products before they become scores. Constant ones cost no register.
template <int kColumns>
class Slopes {
 public:
  SDPA_DEVICE Slopes(const Accumulator<kColumns>& products, const ScoreMod& mod) {
#pragma unroll
    for (int i = 0; i < slopes_.kCount; ++i) slopes_[i] = mod.slope(products[i]);
  }

  // From dS, which is the bias's gradient, to what dQ and dK are sums of.
  SDPA_DEVICE Accumulator<kColumns> chain(Accumulator<kColumns> score_grads) const {
#pragma unroll
    for (int i = 0; i < slopes_.kCount; ++i) score_grads[i] *= slopes_[i];
    return score_grads;
  }

 private:
  Accumulator<kColumns> slopes_;
};

}  // namespace sdpa_memeff::tile
