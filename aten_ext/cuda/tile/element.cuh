// Loads and stores that convert between a tensor's dtype and fp32.
#pragma once

#include <type_traits>

#include "cuda/ptx/math.cuh"

namespace sdpa_memeff::tile {

// What a pointer into a tensor of this dtype points to.
template <DType kType>
using Element = std::conditional_t<kType == DType::f32, float, uint16_t>;

template <DType kType>
SDPA_DEVICE float load_element(const Element<kType>* from) {
  if constexpr (kType == DType::f32) {
    return __ldg(from);
  } else {
    return ptx::unpack<kType>(__ldg(from)).x;
  }
}

template <DType kType>
SDPA_DEVICE void store_element(Element<kType>* to, float value) {
  if constexpr (kType == DType::f32) {
    *to = value;
  } else {
    *to = static_cast<uint16_t>(ptx::pack<kType>(value, 0.f));
  }
}

// Sixteen aligned bytes of a row.
template <DType kType>
struct Chunk {
  static constexpr int kCount = 16 / size_of(kType);

  float values[kCount];

  SDPA_DEVICE static Chunk load(const Element<kType>* from) {
    const uint4 raw = *reinterpret_cast<const uint4*>(from);
    const uint32_t words[4] = {raw.x, raw.y, raw.z, raw.w};
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kType == DType::f32) {
        chunk.values[i] = __uint_as_float(words[i]);
      } else {
        const float2 pair = ptx::unpack<kType>(words[i]);
        chunk.values[2 * i] = pair.x;
        chunk.values[2 * i + 1] = pair.y;
      }
    }
    return chunk;
  }

  // Adds a multiple of as many fp32 numbers.
  SDPA_DEVICE void add(const float* from, float factor) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const auto part = Chunk<DType::f32>::load(from + i);
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i + j] = fmaf(part.values[j], factor, values[i + j]);
    }
  }

  SDPA_DEVICE void scale(float factor) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] *= factor;
  }

  SDPA_DEVICE void store_as_floats(float* to) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      *reinterpret_cast<float4*>(to + i) = make_float4(values[i], values[i + 1], values[i + 2], values[i + 3]);
    }
  }

  SDPA_DEVICE void store(Element<kType>* to) const {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kType == DType::f32) {
        words[i] = __float_as_uint(values[i]);
      } else {
        words[i] = ptx::pack<kType>(values[2 * i], values[2 * i + 1]);
      }
    }
    *reinterpret_cast<uint4*>(to) = make_uint4(words[0], words[1], words[2], words[3]);
  }
};

}  // namespace sdpa_memeff::tile
