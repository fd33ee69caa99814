#include "cpu/simd.h"

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <bit>
#include <cstring>

namespace sdpa_memeff::cpu::CPU_CAPABILITY {
namespace {

using Floats = at::vec::Vectorized<float>;
static_assert(kLanes % Floats::size() == 0, "a row must be a whole number of vectors");

// Weights below exp(-80) become zero. They cannot show in a sum that holds a 1, and denormal numbers are slow.
constexpr float kSmallestExponent = -80.f;

template <DType kType>
using Element =
    std::conditional_t<kType == DType::f32, float, std::conditional_t<kType == DType::f16, c10::Half, c10::BFloat16>>;

void widen(DType dtype, const void* from, int64_t stride, float* to, int count, float factor) {
  with_dtype(dtype, [=]<DType kType>() {
    using T = Element<kType>;
    const T* source = static_cast<const T*>(from);
    int i = 0;
    for (; stride == 1 && i + Floats::size() <= count; i += Floats::size()) {
      Floats values;
      if constexpr (std::is_same_v<T, float>) {
        values = Floats::loadu(source + i);
      } else {
        at::vec::load_to_float(source + i, values);
      }
      (values * Floats(factor)).store(to + i);
    }
    for (; i < count; ++i) to[i] = static_cast<float>(source[i * stride]) * factor;
  });
}

void narrow(DType dtype, const float* from, void* to, int64_t stride, int count, float factor) {
  with_dtype(dtype, [=]<DType kType>() {
    using T = Element<kType>;
    for (int i = 0; i < count; ++i) static_cast<T*>(to)[i * stride] = static_cast<T>(from[i] * factor);
  });
}

void transpose(const float* from, int64_t from_pitch, float* to, int64_t to_pitch, int rows, int columns) {
  constexpr int kBlock = Floats::size();
  const int block_rows = rows / kBlock * kBlock, block_columns = columns / kBlock * kBlock;
  for (int i = 0; i < block_rows; i += kBlock) {
    for (int j = 0; j < block_columns; j += kBlock) {
      at::vec::transpose_mxn<float, kBlock, kBlock>(from + i * from_pitch + j, from_pitch, to + j * to_pitch + i,
                                                    to_pitch);
    }
  }
  for (int i = 0; i < rows; ++i) {
    for (int j = i < block_rows ? block_columns : 0; j < columns; ++j) to[j * to_pitch + i] = from[i * from_pitch + j];
  }
}

// One block of the result, in registers. Its last vector has `last` columns.
template <int kRows, int kVectors>
C10_ALWAYS_INLINE void multiply_block(const Operands& operands, int row, int column, int last) {
  const auto lanes = [last](int vector) { return vector == kVectors - 1 ? last : Floats::size(); };
  Floats sums[kRows][kVectors];
  for (auto& sums_of_row : sums) std::fill_n(sums_of_row, kVectors, Floats(0.f));
  for (int k = 0; k < operands.depth; ++k) {
    for (int j = 0; j < kVectors; ++j) {
      const float* right = operands.right + k * operands.right_pitch + column + j * Floats::size();
      const Floats factors = Floats::loadu(right, lanes(j));
      for (int i = 0; i < kRows; ++i) {
        sums[i][j] = at::vec::fmadd(Floats(operands.left[(row + i) * operands.left_pitch + k]), factors, sums[i][j]);
      }
    }
  }
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kVectors; ++j) {
      float* result = operands.result + (row + i) * operands.result_pitch + column + j * Floats::size();
      (operands.accumulate ? Floats::loadu(result, lanes(j)) + sums[i][j] : sums[i][j]).store(result, lanes(j));
    }
  }
}

template <int kRows>
void multiply_rows(const Operands& operands, int row, int columns) {
  constexpr int kVectors = Floats::size() == 16 ? 4 : 2;  // AVX-512 has twice the registers.
  int column = 0;
  for (; column + kVectors * Floats::size() <= columns; column += kVectors * Floats::size()) {
    multiply_block<kRows, kVectors>(operands, row, column, Floats::size());
  }
  for (; column < columns; column += Floats::size()) {
    multiply_block<kRows, 1>(operands, row, column, smaller<int>(columns - column, Floats::size()));
  }
}

void multiply_in_order(const Operands& operands, int rows, int columns) {
  int row = 0;
  for (; row + 4 <= rows; row += 4) multiply_rows<4>(operands, row, columns);
  for (; row < rows; ++row) multiply_rows<1>(operands, row, columns);
}

void to_scores(float* row, int count, const ScoreMod& scaled, const float* bias, float* derivatives) {
  const ScoreMod mod = scaled.with_scale(1.f);
  for (int i = 0; mod.softcap && i < count; i += Floats::size()) {  // ScoreMod::squash, a vector at a time.
    (Floats::loadu(row + i) * Floats(mod.tanh_factor())).tanh().store(row + i);
  }
  for (int i = 0; derivatives && i < count; ++i) derivatives[i] = ScoreMod::derivative(row[i]);
  for (int i = 0; i < count; ++i) row[i] = bias ? mod.score(row[i], bias[i]) : mod.score(row[i]);
}

void add_alibi(float* scores, int count, float slope, int distance) {
  for (int i = 0; i < count; ++i) scores[i] = ScoreMod::with_alibi(scores[i], slope, static_cast<float>(distance - i));
}

void multiply(float* row, int count, float factor) {
  for (int i = 0; i < count; ++i) row[i] *= factor;
}

void hide(float* __restrict scores, const uint8_t* mask, int64_t stride, int count) {
  for (int i = 0; i < count; ++i) scores[i] = mask[i * stride] ? scores[i] : -INFINITY;
}

void hide_by_bits(float* __restrict scores, const uint32_t* words, int width) {
  for (int first = 0; first < width; first += kLanes) {
    const uint32_t bits = words[first / 32] >> first % 32;
#pragma GCC unroll 1  // Unrolled, the loop would not be vectorised.
    for (int i = 0; i < kLanes; ++i) scores[first + i] = bits >> i & 1 ? scores[first + i] : -INFINITY;
  }
}

float largest(const float* scores, int width) {
  const auto larger = [](const Floats& a, const Floats& b) { return at::vec::clamp_min(a, b); };
  Floats result(-INFINITY);
  for (int i = 0; i < width; i += Floats::size()) result = larger(result, Floats::loadu(scores + i));
  return at::vec::vec_reduce_all<float>(larger, result);
}

float exponentiate(float* scores, int width, float shift) {
  const Floats zero(0.f);
  Floats sum = zero;
  for (int i = 0; i < width; i += Floats::size()) {
    const Floats exponent = Floats::loadu(scores + i) - Floats(shift);
    const Floats negligible = exponent < Floats(kSmallestExponent);
    const Floats weights = Floats::blendv(Floats::blendv(exponent, zero, negligible).exp(), zero, negligible);
    weights.store(scores + i);
    sum = sum + weights;
  }
  return at::vec::vec_reduce_all<float>(std::plus<Floats>(), sum);
}

void draw(const DropoutStream& stream, uint32_t batch_head, int query, int rows, int key, int width, uint16_t* draws) {
  static_assert(std::endian::native == std::endian::little,
                "a word is copied as an even key's draw, then an odd one's");
  const uint32_t first_group = DropoutStream::key_group(key);
  for (int row = 0; row < rows; ++row) {
    if (row & 8) continue;  // Drawn together with row - 8.
    const uint32_t query_group = DropoutStream::query_group(query + row);
    uint32_t words[4][kKeyTile / 4];  // By word first, so that the compiler vectorises across Philox calls.
    for (int group = 0; group < width / 4; ++group) {
      const Draws drawn = stream.draw(batch_head, query_group, first_group + group);
      for (int word = 0; word < 4; ++word) words[word][group] = drawn.words[word];
    }
    // The same word of four neighbouring groups covers eight neighbouring keys.
    for (int word = 0; word < 4; ++word) {
      uint16_t* to = draws + (row + word % 2 * 8) * kKeyPitch + word / 2 * 8;
      for (int column = 0; column < width; column += 16) std::memcpy(to + column, &words[word][column / 4], 16);
    }
  }
}

void drop(float* row, const uint16_t* draws, int width, uint32_t threshold) {
  for (int i = 0; i < width; ++i) row[i] = draws[i] >= static_cast<int>(threshold) ? row[i] : 0.f;
}

void softmax_gradient(float* gradient, const float* weights, int width, float keep_scale, float delta) {
  for (int i = 0; i < width; ++i) gradient[i] = weights[i] * (gradient[i] * keep_scale - delta);
}

}  // namespace

extern constinit const Simd kSimd{.widen = widen,
                                  .narrow = narrow,
                                  .transpose = transpose,
                                  .multiply_in_order = multiply_in_order,
                                  .to_scores = to_scores,
                                  .add_alibi = add_alibi,
                                  .multiply = multiply,
                                  .hide = hide,
                                  .hide_by_bits = hide_by_bits,
                                  .largest = largest,
                                  .exponentiate = exponentiate,
                                  .draw = draw,
                                  .drop = drop,
                                  .softmax_gradient = softmax_gradient};

}  // namespace sdpa_memeff::cpu::CPU_CAPABILITY
