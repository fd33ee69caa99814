// A tile of Q, K, V or dO in shared memory, and its way there.
#pragma once

#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/matrix.cuh"
#include "cuda/tile/element.cuh"
#include "cuda/tile/pages.cuh"

namespace sdpa_memeff::portable {

// Evenly spaced rows in global memory. A tile gets zeros for what lies past `count` rows or `channels` channels.
template <DType kType>
struct Rows {
  const tile::Element<kType>* first;
  int64_t stride;
  int count;
  int channels;

  SDPA_DEVICE static Rows of(const RowView& view, int batch, int head, int first_row, int count, int channels) {
    return {view.row<tile::Element<kType>>(batch, head, first_row), view.row_stride, count, channels};
  }

  SDPA_DEVICE bool has(int row) const { return row < count; }
  SDPA_DEVICE int64_t offset(int row) const { return row * stride; }
  SDPA_DEVICE Rows from(int row, int channel) const {
    return {first + offset(row) + channel, stride, count - row, channels - channel};
  }
};

// Rows of K or V for a forward pass, which may lie in pages.
template <DType kType>
struct CachedRows {
  const Pages& pages;
  const RowView& view;
  int batch;
  int head;
  int first_key;  // In the tensor, or in the table.
  Range used;     // Counted from there. No other slot of a page is read.
  int first_channel;
  int channels;  // From there on.

  SDPA_DEVICE CachedRows from(int row, int channel) const {
    return {pages,
            view,
            batch,
            head,
            first_key + row,
            {used.begin - row, used.end - row},
            first_channel + channel,
            channels - channel};
  }
  SDPA_DEVICE Rows<kType> dense() const {
    return {view.row<tile::Element<kType>>(batch, head, first_key) + first_channel, view.row_stride, used.end,
            channels};
  }

  // The first `count` rows, if they are evenly spaced: always without pages, and mostly with. Else `first` is null.
  SDPA_DEVICE Rows<kType> if_dense(int count) const {
    if (!pages) return dense();
    const auto [page, row] = pages.find(batch, first_key);
    if (page < 0 || used.begin > 0 || row + smaller(count, used.end) > pages.size) return {};
    return {view.row<tile::Element<kType>>(page, head, row) + first_channel, view.row_stride, used.end, channels};
  }
};

// Rows are dense, and made of 16-byte chunks. Chunk c of row r is stored in place c ^ (r % 8), so that the same chunk
// of eight successive rows covers every bank once. Rows of four chunks lie two abreast, so there it is c ^ (r / 2 % 4).
template <DType kType, int kRows, int kChannels>
struct SharedTile {
  static constexpr int kRowBytes = kChannels * size_of(kType);
  static constexpr int kBytes = kRows * kRowBytes;
  static constexpr int kSpan = smaller(kRowBytes, 128);
  static_assert(kRowBytes % 128 == 0 || kRowBytes == 64, "the swizzle permutes eight chunks, or four");

  unsigned char* data;
  uint32_t thread;  // Among those that copy.

  // Starts a copy by the whole block, or by one warp. `Source` is Rows, or like it. The offsets of two rows whose
  // numbers have no bit in common must add up, which leaves little arithmetic for each copy.
  // Only with kRagged may a row end inside a chunk.
  template <int kThreads, bool kRagged = false, class Source>
  SDPA_DEVICE void copy_from(const Source& source, int first_channel = 0) const {
    // Neighbouring threads take a row, a span at a time.
    constexpr int kAbreast = kSpan / 16, kRowsAtOnce = kThreads / kAbreast, kSize = size_of(kType);
    static_assert(kRows % kRowsAtOnce == 0 || kRows < kRowsAtOnce, "threads copy equal shares, or a row each");
    if (kRows < kRowsAtOnce && thread >= kRows * kAbreast) return;
    const int first_row = thread / kAbreast, first_byte = thread % kAbreast * 16,
              channel = first_channel + first_byte / kSize;
    const tile::Element<kType>* from = source.first + source.offset(first_row) + channel;
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce) {
#pragma unroll
      for (int byte = 0; byte < kRowBytes; byte += kSpan) {
        const uint32_t to = address(first_row, first_byte, row, byte);
        const tile::Element<kType>* chunk = from + source.offset(row) + byte / kSize;
        const bool exists = source.has(first_row + row) && byte / kSize < source.channels - channel;
        if constexpr (kRagged) {
          ptx::copy_async_part(to, chunk, exists ? smaller((source.channels - channel) * kSize - byte, 16) : 0);
        } else {
          ptx::copy_async(to, chunk, exists);
        }
      }
    }
  }

  template <int kThreads>
  SDPA_DEVICE void copy_from(const CachedRows<kType>& source, int first_channel = 0) const {
    if constexpr (kType == DType::f32) {  // Whose kernels have no registers to spare for the other way.
      if (!source.pages) return copy_from<kThreads>(source.dense(), first_channel);
    } else if (const Rows<kType> dense = source.if_dense(kRows); !source.pages || dense.first) {
      return copy_from<kThreads>(dense, first_channel);
    }
    constexpr int kAbreast = kSpan / 16, kSize = size_of(kType);
    const int first_byte = thread % kAbreast * 16, channel = first_channel + first_byte / kSize;
#pragma unroll(kRows == 16 ? 4 : 1)
    for (int past = 0; past < kRows; past += kThreads / kAbreast) {
      const int row = past + thread / kAbreast;
      if (kRows < kThreads / kAbreast && row >= kRows) break;
      const bool in_use = source.used.contains(row);
      const Pages::Slot slot = in_use ? source.pages.find(source.batch, source.first_key + row) : Pages::Slot{};
      const auto* from = source.view.template row<tile::Element<kType>>(slot.page, source.head, slot.row) +
                         source.first_channel + channel;
#pragma unroll
      for (int byte = 0; byte < kRowBytes; byte += kSpan) {
        tile::copy_from_slot(data + offset(row, first_byte) + byte, from + byte / kSize, slot,
                             in_use && byte / kSize < source.channels - channel);
      }
    }
  }

  // Each of these three loads 32 bytes, from `byte` on, of 16 rows, from `row` on. Both are multiples of those sizes.

  // As the left operand of a product over channels.
  SDPA_DEVICE void load_left(uint32_t (&to)[4], int row, int byte) const {
    ptx::load_matrices(to, address(lane() % 16, lane() / 16 * 16, row, byte));
  }

  // As two right operands of a product over channels: the first eight rows, then the others.
  SDPA_DEVICE void load_right(uint32_t (&to)[4], int row, int byte) const {
    ptx::load_matrices(to, address(lane() / 16 * 8 + lane() % 8, lane() / 8 % 2 * 16, row, byte));
  }

  // As two right operands of a product over rows: the first eight channels, then the others. For 16-bit elements.
  SDPA_DEVICE void load_right_transposed(uint32_t (&to)[4], int row, int byte) const {
    ptx::load_matrices_transposed(to, address(lane() % 16, lane() / 16 * 16, row, byte));
  }

  // The same for fp32, which ldmatrix cannot transpose: 16 channels of 8 rows. The rows come in the order in which an
  // accumulator holds its columns, so that the accumulator can be the left operand as it is.
  SDPA_DEVICE void load_right_words(uint32_t (&to)[4], int row, int byte) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at = offset(lane() % 4 * 2 + i % 2, lane() / 4 * 4, row, byte + i / 2 * 32);
      to[i] = *reinterpret_cast<const uint32_t*>(data + at);
    }
  }

 private:
  SDPA_DEVICE uint32_t lane() const { return thread % 32; }
  SDPA_DEVICE static int swizzle(int row) { return row % 8 / (128 / kSpan) * 16; }
  SDPA_DEVICE static int offset(int row, int byte) { return row * kRowBytes + (byte ^ swizzle(row)); }

  // Arranged so that a lane needs four registers for all its addresses, and the rest is a constant in the instruction.
  SDPA_DEVICE static int offset(int lane_row, int lane_byte, int row, int byte) {
    return (offset(lane_row, lane_byte) ^ (byte % 128 ^ swizzle(row))) + (row * kRowBytes + byte / 128 * 128);
  }
  SDPA_DEVICE uint32_t address(int lane_row, int lane_byte, int row, int byte) const {
    return ptx::shared_address(data) + offset(lane_row, lane_byte, row, byte);
  }
};

}  // namespace sdpa_memeff::portable
