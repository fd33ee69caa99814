// Device memory that starts out as NaN, with margins that must stay so.
#pragma once

#include <memory>
#include <vector>

#include "cuda/launch.cuh"

namespace sdpa_memeff::check {

using Bytes = std::vector<unsigned char>;

inline constexpr unsigned char kPoison = 0xff;  // Bytes of this value are NaN in every floating-point type.

class Buffer {
 public:
  // `exact` leaves out the margins, so that a sanitizer sees the first byte out of bounds.
  explicit Buffer(size_t bytes, bool exact = false) : bytes_(bytes), margin_(exact ? 0 : 4096) {
    void* memory;
    cuda::check(cudaMalloc(&memory, bytes + 2 * margin_), "allocating");
    memory_.reset(static_cast<unsigned char*>(memory));
    cuda::check(cudaMemsetAsync(memory, kPoison, bytes + 2 * margin_), "poisoning");
  }

  unsigned char* data() const { return memory_.get() + margin_; }
  size_t size() const { return bytes_; }

  void poison() { cuda::check(cudaMemsetAsync(data(), kPoison, bytes_), "poisoning"); }
  void write(const void* from, size_t bytes) {
    cuda::check(cudaMemcpy(data(), from, bytes, cudaMemcpyHostToDevice), "uploading");
  }
  Bytes read() const { return read(data(), bytes_); }

  bool margins_intact() const {
    const Bytes intact(margin_, kPoison);
    return !margin_ || (read(memory_.get(), margin_) == intact && read(data() + bytes_, margin_) == intact);
  }

 private:
  struct Free {
    void operator()(void* memory) const { cudaFree(memory); }
  };

  static Bytes read(const void* from, size_t size) {
    Bytes bytes(size);
    cuda::check(cudaMemcpy(bytes.data(), from, size, cudaMemcpyDeviceToHost), "running or downloading");
    return bytes;
  }

  size_t bytes_;
  size_t margin_;
  std::unique_ptr<unsigned char, Free> memory_;
};

}  // namespace sdpa_memeff::check
