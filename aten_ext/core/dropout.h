// The dropout stream: which scores a seed and an offset drop. Every back end draws from here.
//
// One Philox4x32-7 call gives 16 bits to each of the eight scores {i, i+8} x {j, j+1, j+8, j+9} of a 16x16 block,
// which are the ones that a thread holds in a tensor-core accumulator.
#pragma once

#include <cmath>

#include "core/host_device.h"

namespace sdpa_memeff {

// Set in the offset that our forward pass returns, so that a backward pass knows whose stream it must replay.
inline constexpr uint64_t kOffsetMark = uint64_t{1} << 62;

// How far one call advances torch's generator. Positions go into other counter words, so one step is enough.
inline constexpr uint64_t kOffsetStep = 4;

struct Dropout {
  uint32_t threshold = 0;  // A score is kept when its 16-bit draw is at least this.
  float keep_scale = 1.f;  // 1 / (1 - p).
  uint64_t seed = 0;
  uint64_t offset = 0;
  const int64_t* device_seed = nullptr;  // In a CUDA graph these two replace `seed` and `offset`.
  const int64_t* device_offset = nullptr;

  static Dropout with_probability(double p) {
    const auto threshold = static_cast<uint32_t>(std::lround(p * 65536));
    if (threshold == 0) return {};
    return {.threshold = threshold, .keep_scale = p < 1 ? static_cast<float>(1 / (1 - p)) : 0.f};
  }
  SDPA_HOST_DEVICE explicit operator bool() const { return threshold != 0; }

  // Whether a graph pairs our backward pass with another back end's forward pass, which the host cannot see. The
  // gradients are then made NaN.
  SDPA_HOST_DEVICE bool is_foreign() const {
    return device_offset && !(static_cast<uint64_t>(*device_offset) & kOffsetMark);
  }
  SDPA_HOST_DEVICE float checked_keep_scale() const { return is_foreign() ? NAN : keep_scale; }
};

// Word (query / 8) % 2 + 2 * ((key / 8) % 2) holds the even key's draw in its low half and the odd key's above it.
struct Draws {
  uint32_t words[4];

  SDPA_HOST_DEVICE uint32_t at(int query, int key) const {
    return words[(query >> 3 & 1) + (key >> 2 & 2)] >> (key & 1) * 16 & 0xffff;
  }
};

class DropoutStream {
 public:
  SDPA_HOST_DEVICE explicit DropoutStream(const Dropout& dropout) {
    const uint64_t seed = dropout.device_seed ? *dropout.device_seed : dropout.seed;
    const uint64_t offset = dropout.device_offset ? *dropout.device_offset : dropout.offset;
    const uint64_t call = (offset & ~kOffsetMark) / kOffsetStep;
    key_[0] = static_cast<uint32_t>(seed);
    key_[1] = static_cast<uint32_t>(seed >> 32) ^ static_cast<uint32_t>(call >> 32);
    call_ = static_cast<uint32_t>(call);
  }

  // Scores that agree in both groups share a call.
  SDPA_HOST_DEVICE static uint32_t query_group(int query) { return (query >> 4) * 8 + (query & 7); }
  SDPA_HOST_DEVICE static uint32_t key_group(int key) { return (key >> 4) * 4 + (key >> 1 & 3); }

  // `batch_head` is batch * heads + head.
  SDPA_HOST_DEVICE Draws draw(uint32_t batch_head, uint32_t query_group, uint32_t key_group) const {
    constexpr uint32_t kFirst = 0xD2511F53, kSecond = 0xCD9E8D57;
    uint32_t a = query_group, b = batch_head, c = key_group, d = call_;
    for (uint32_t round = 0; round < 7; ++round) {
      const uint32_t first = high_product(kFirst, a), second = high_product(kSecond, c);
      const uint32_t next_b = kSecond * c, next_d = kFirst * a;
      a = second ^ b ^ (key_[0] + round * 0x9E3779B9);
      c = first ^ d ^ (key_[1] + round * 0xBB67AE85);
      b = next_b;
      d = next_d;
    }
    return {{a, b, c, d}};
  }

  SDPA_HOST_DEVICE uint32_t draw_one(uint32_t batch_head, int query, int key) const {
    return draw(batch_head, query_group(query), key_group(key)).at(query, key);
  }

  // The draw as a number in (0, 1) that exceeds p exactly when the score is kept.
  SDPA_HOST_DEVICE float uniform(uint32_t batch_head, int query, int key) const {
    return (static_cast<float>(draw_one(batch_head, query, key)) + 0.5f) / 65536;
  }

 private:
  uint32_t key_[2];
  uint32_t call_;
};

}  // namespace sdpa_memeff
