#include "driver/tensor.h"

#include <bit>
#include <cstring>

#include "emulator/narrow_floats.h"

namespace sdpa_memeff::check {
namespace {

void encode(DType dtype, float value, unsigned char* to) {
  if (dtype == DType::boolean) {
    *to = value != 0;
  } else if (dtype == DType::f32) {
    std::memcpy(to, &value, 4);
  } else {
    const uint16_t bits = emulator::narrow(dtype, value);
    std::memcpy(to, &bits, 2);
  }
}

float decode(DType dtype, const unsigned char* from) {
  uint32_t bits = 0;
  for (int i = 0; i < size_of(dtype); ++i) bits |= uint32_t{from[i]} << 8 * i;
  return dtype == DType::boolean ? bits
         : dtype == DType::f32   ? std::bit_cast<float>(bits)
                                 : emulator::widen(dtype, bits);
}

uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 31) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 29) * 0xd6e8feb86659fd93;
  return x ^ x >> 32;
}

}  // namespace

float round_to(DType dtype, float value) {
  return dtype == DType::f32 ? value : emulator::widen(dtype, emulator::narrow(dtype, value));
}

uint64_t random_bits(uint64_t seed, Index index) {
  const auto join = [](uint64_t high, uint64_t low) { return high << 32 | low; };
  return scramble(scramble(scramble(seed + 1) + join(index[0], index[1])) + join(index[2], index[3]));
}

double random_normal(uint64_t seed, Index index) {
  const uint64_t bits = random_bits(seed, index);
  const float radius = ((bits >> 40) + 0.5) * 0x1p-24, turn = (bits & 0xffffff) * 0x1p-24;
  return std::sqrt(-2 * std::log(radius)) * std::cos(6.2831853f * turn);
}

Tensor::Tensor(DType dtype, Index sizes, Layout layout, bool exact)
    : dtype_(dtype), sizes_(sizes), offset_(layout.offset), buffer_(lay_out(layout), exact) {}

int64_t Tensor::lay_out(Layout layout) {
  int64_t stride = 1;
  for (int depth = 3; depth >= 0; --depth) {
    const int axis = layout.order[depth];
    strides_[axis] = sizes_[axis] > 1 ? stride : 0;
    stride = round_up<int64_t>(stride * sizes_[axis], layout.row_multiple) + layout.gaps * 16 / size_of(dtype_);
  }
  writable_ = sizes_;
  if (layout.owns_padding && strides_[3] == 1) writable_[3] = round_up(sizes_[3], layout.row_multiple);
  return byte_of({writable_[0] - 1, writable_[1] - 1, writable_[2] - 1, writable_[3] - 1}) + size_of(dtype_);
}

int64_t Tensor::byte_of(Index index) const {
  int64_t element = offset_;
  for (int axis = 0; axis < 4; ++axis) element += index[axis] * strides_[axis];
  return element * size_of(dtype_);
}

RowView Tensor::rows() const {
  return {buffer_.data() + byte_of({}), strides_[0], strides_[1], strides_[2] ? strides_[2] : sizes_[3]};
}

ScoreView Tensor::scores() const {
  return {buffer_.data() + byte_of({}), dtype_, strides_[0], strides_[1], strides_[2], strides_[3]};
}

StatView Tensor::stats(bool packed) const {
  float* data = reinterpret_cast<float*>(buffer_.data());
  return packed ? StatView::packed(data, sizes_[3]) : StatView::dense(data, sizes_[1], sizes_[3]);
}

HeadView Tensor::heads() const {
  return {reinterpret_cast<float*>(buffer_.data()), static_cast<int>(strides_[0]), static_cast<int>(strides_[1])};
}

void Tensor::fill(const std::function<float(Index)>& value) {
  Bytes bytes(buffer_.size(), kPoison);
  for_each_index(sizes_, [&](Index index) { encode(dtype_, value(index), &bytes[byte_of(index)]); });
  buffer_.write(bytes.data(), bytes.size());
}

void Tensor::fill_quickly(unsigned seed) {
  constexpr size_t kPeriod = 262139;  // A prime, so that rows do not repeat.
  const size_t width = size_of(dtype_), total = buffer_.size();
  Bytes bytes(smaller(kPeriod * width, total));
  for (size_t i = 0; i < bytes.size(); i += width) encode(dtype_, random_normal(seed, {0, 0, 0, int(i)}), &bytes[i]);
  buffer_.write(bytes.data(), bytes.size());
  for (size_t done = bytes.size(); done < total; done *= 2) {
    cuda::check(
        cudaMemcpy(buffer_.data() + done, buffer_.data(), smaller(done, total - done), cudaMemcpyDeviceToDevice),
        "filling");
  }
}

Array Tensor::read() const {
  const Bytes bytes = buffer_.read();
  Array array(sizes_);
  double* next = array.values.data();
  for_each_index(sizes_, [&](Index index) { *next++ = decode(dtype_, &bytes[byte_of(index)]); });
  return array;
}

bool Tensor::surroundings_intact() const {
  Bytes bytes = buffer_.read();
  for_each_index(writable_, [&](Index index) { std::memset(&bytes[byte_of(index)], kPoison, size_of(dtype_)); });
  return bytes == Bytes(bytes.size(), kPoison) && buffer_.margins_intact();
}

}  // namespace sdpa_memeff::check
