// Reads a row of a mask as bits, 16 keys at a time and at any alignment.
#pragma once

#include "core/views.h"
#include "cuda/ptx/common.cuh"

namespace sdpa_memeff::passes {

inline constexpr int kChunk = 16;

SDPA_DEVICE uint32_t nonzero_bytes(uint32_t word) {
  const uint32_t flags = (((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) & 0x80808080;
  return flags * 0x00204081 >> 28;  // Moves bits 7, 15, 23 and 31 to the top four.
}

SDPA_DEVICE uint32_t nonzero_bytes(uint4 chunk) {
  return nonzero_bytes(chunk.x) | nonzero_bytes(chunk.y) << 4 | nonzero_bytes(chunk.z) << 8 |
         nonzero_bytes(chunk.w) << 12;
}

// Each reader turns up to 16 keys into bits. Those past `count` may be anything. The fastest come first.
struct BitsReader {
  uint32_t found;

  SDPA_DEVICE void load(const unsigned char* at, int, int64_t) { found = __ldg(reinterpret_cast<const uint16_t*>(at)); }
  SDPA_DEVICE uint32_t bits() const { return found; }
};

struct AlignedReader {
  uint4 chunk;

  SDPA_DEVICE void load(const unsigned char* at, int, int64_t) { chunk = __ldg(reinterpret_cast<const uint4*>(at)); }
  SDPA_DEVICE uint32_t bits() const { return nonzero_bytes(chunk); }
};

struct ShiftedReader {
  uint4 chunks[2];
  int shift;

  SDPA_DEVICE void load(const unsigned char* at, int, int64_t) {
    shift = reinterpret_cast<uintptr_t>(at) % kChunk;
    chunks[0] = __ldg(reinterpret_cast<const uint4*>(at - shift));
    chunks[1] = __ldg(reinterpret_cast<const uint4*>(at - shift) + 1);
  }
  SDPA_DEVICE uint32_t bits() const { return (nonzero_bytes(chunks[0]) | nonzero_bytes(chunks[1]) << kChunk) >> shift; }
};

struct BytewiseReader {
  uint32_t found;

  SDPA_DEVICE void load(const unsigned char* at, int count, int64_t stride) {
    found = 0;
#pragma unroll
    for (int key = 0; key < kChunk; ++key) found |= uint32_t{key < count && __ldg(at + key * stride)} << key;
  }
  SDPA_DEVICE uint32_t bits() const { return found; }
};

// The memory that a bool mask spans. Whole aligned chunks must not reach outside it, as they could in its first and
// last rows.
struct MaskSpan {
  const unsigned char* begin;
  const unsigned char* end;

  static MaskSpan of(const ScoreView& mask, int batch, int heads, int queries, int keys) {
    const auto* begin = static_cast<const unsigned char*>(mask.data);
    return {begin, begin + mask.offset(batch - 1, heads - 1, queries - 1, keys - 1) + 1};
  }

  // Whether an AlignedReader, or else a ShiftedReader, may read so many dense keys.
  SDPA_DEVICE bool covers(const unsigned char* first, int keys, bool aligned) const {
    const int reach = round_up(keys, kChunk) + (aligned ? 0 : kChunk);
    return first - reinterpret_cast<uintptr_t>(first) % kChunk >= begin && first + reach <= end;
  }
};

}  // namespace sdpa_memeff::passes
