// A strided four-dimensional tensor on the device, and its dense copy on the host.
#pragma once

#include <array>
#include <functional>

#include "core/views.h"
#include "driver/buffer.h"

namespace sdpa_memeff::check {

using Index = std::array<int, 4>;

// The nearest number that `dtype` can hold.
float round_to(DType dtype, float value);

// Dimensions of size 1 broadcast.
struct Array {
  Index sizes{};
  std::vector<double> values;

  Array() = default;
  explicit Array(Index sizes) : sizes(sizes), values(int64_t{1} * sizes[0] * sizes[1] * sizes[2] * sizes[3]) {}

  int64_t position(Index index) const {
    int64_t position = 0;
    for (int axis = 0; axis < 4; ++axis) position = position * sizes[axis] + (sizes[axis] > 1 ? index[axis] : 0);
    return position;
  }
  double& operator[](Index index) { return values[position(index)]; }
  double operator[](Index index) const { return values[position(index)]; }
};

template <class Visit>
void for_each_index(Index sizes, Visit visit) {
  for (int b = 0; b < sizes[0]; ++b) {
    for (int h = 0; h < sizes[1]; ++h) {
      for (int row = 0; row < sizes[2]; ++row) {
        for (int column = 0; column < sizes[3]; ++column) visit(Index{b, h, row, column});
      }
    }
  }
}

struct Layout {
  Index order = {0, 1, 2, 3};  // Outermost first.
  int row_multiple = 1;        // Of the innermost dimension's room, in elements.
  bool gaps = false;           // Sixteen unused bytes after each run of each dimension.
  int offset = 0;
  bool owns_padding = false;  // Each row may be written up to the next multiple of `row_multiple`.
};

class Tensor {
 public:
  Tensor(DType dtype, Index sizes, Layout layout, bool exact);

  Index sizes() const { return sizes_; }
  Buffer& buffer() { return buffer_; }

  RowView rows() const;
  ScoreView scores() const;
  StatView stats(bool packed) const;  // Of a [batch, heads, 1, length] tensor.
  HeadView heads() const;             // Of a [batch, heads, 1, 1] tensor.

  void fill(const std::function<float(Index)>& value);
  void fill_quickly(unsigned seed);  // With normal numbers that repeat, gaps included.
  Array read() const;
  bool surroundings_intact() const;  // Whether every byte that belongs to no element is still poison.

 private:
  int64_t lay_out(Layout layout);  // Returns the bytes needed.
  int64_t byte_of(Index index) const;

  DType dtype_;
  Index sizes_;
  std::array<int64_t, 4> strides_;
  int offset_;
  Index writable_;
  Buffer buffer_;
};

// Random numbers that depend on their arguments alone.
uint64_t random_bits(uint64_t seed, Index index);
double random_normal(uint64_t seed, Index index);

}  // namespace sdpa_memeff::check
