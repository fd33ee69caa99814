// A few lines of test framework, for sources that compile both for a GPU and for the emulator.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "core/host_device.h"
#include "cuda/ptx/common.cuh"
#include "driver/buffer.h"

namespace sdpa_memeff::check {

bool add_test(const char* name, void (*test)());

#define TEST(name)                                        \
  static void name();                                     \
  static const bool name##_added = add_test(#name, name); \
  static void name()

template <class T>
class DeviceVector {
 public:
  explicit DeviceVector(size_t count) : buffer_(count * sizeof(T)) {}  // Poisoned.
  explicit DeviceVector(const std::vector<T>& values) : DeviceVector(values.size()) {
    buffer_.write(values.data(), buffer_.size());
  }

  T* data() const { return reinterpret_cast<T*>(buffer_.data()); }

  std::vector<T> read() const {
    if (!buffer_.margins_intact()) throw std::runtime_error("memory beside a result was written");
    std::vector<T> values(buffer_.size() / sizeof(T));
    std::memcpy(values.data(), buffer_.read().data(), buffer_.size());
    return values;
  }

 private:
  Buffer buffer_;
};

template <class T, class Function>
std::vector<T> tabulate(int count, Function value) {
  std::vector<T> values(count);
  for (int i = 0; i < count; ++i) values[i] = static_cast<T>(value(i));
  return values;
}

// NaN equals NaN.
template <class T>
void expect_equal(const std::string& what, const std::vector<T>& actual, const std::vector<T>& expected) {
  if (actual.size() != expected.size()) throw std::runtime_error(what + ": the sizes differ");
  for (size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i] || (actual[i] != actual[i] && expected[i] != expected[i])) continue;
    throw std::runtime_error(what + ": element " + std::to_string(i) + " is " + std::to_string(actual[i]) + ", not " +
                             std::to_string(expected[i]));
  }
}

template <class T, class Function>
void expect_each(const std::string& what, const DeviceVector<T>& actual, Function expected) {
  const std::vector<T> values = actual.read();
  expect_equal(what, values, tabulate<T>(values.size(), expected));
}

template <auto kKernel, class Args>
void run_block(int threads, int shared_bytes, const Args& args) {
  cuda::launch<kKernel>({.blocks = 1, .threads = threads, .shared_bytes = shared_bytes}, args, nullptr);
}

template <class T>
SDPA_DEVICE T* shared(int offset = 0) {
  return reinterpret_cast<T*>(ptx::dynamic_shared_memory() + offset);
}

// An integer in [-4, 4] with no pattern. Sums of products of these are exact in every type.
inline float small_integer(uint32_t i) { return static_cast<int>((i * i * 2654435761u + i * 40503u) >> 16) % 9 - 4; }

}  // namespace sdpa_memeff::check
