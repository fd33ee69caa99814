// An int that the GPU can divide by in three instructions, where a plain division takes some thirty.
#pragma once

#include "core/host_device.h"

namespace sdpa_memeff {

class Divisor {
 public:
  // For a positive value. Dividends must not be negative.
  constexpr Divisor(int value = 1) : value_(value) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - value) << 32) / value + 1);
  }

  SDPA_HOST_DEVICE constexpr operator int() const { return value_; }

  // The reciprocal, rounded up, is (2^32 + multiplier) / 2^(32 + shift).
  SDPA_HOST_DEVICE int quotient(int dividend) const {
    const auto n = static_cast<uint32_t>(dividend);
    return static_cast<int>((high_product(n, multiplier_) + n) >> shift_);
  }
  SDPA_HOST_DEVICE int remainder(int dividend) const { return dividend - quotient(dividend) * value_; }

  // Takes the lowest digit off a number.
  SDPA_HOST_DEVICE int take(int& number) const {
    const int digit = remainder(number);
    number = quotient(number);
    return digit;
  }

 private:
  int value_;
  uint32_t multiplier_ = 0;
  uint32_t shift_ = 0;
};

}  // namespace sdpa_memeff
