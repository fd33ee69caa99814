// What the kernels take from ATen: threads, memory and the matrix product.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "core/host_device.h"

namespace sdpa_memeff::cpu {

int thread_count();

// Calls `work` once on each of `threads` of ATen's threads.
void run_on_threads(int threads, const std::function<void()>& work);

// Runs worker(task) for each task in [0, tasks), with one worker from make_worker() on each thread. Masks make tasks
// uneven, so each thread takes the next one when it is free. No result may depend on who that is.
template <class MakeWorker>
void for_each_task(int64_t tasks, MakeWorker make_worker) {
  std::atomic<int64_t> next = 0;
  run_on_threads(static_cast<int>(smaller<int64_t>(tasks, thread_count())), [&] {
    auto worker = make_worker();
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) worker(task);
  });
}

// Uninitialised memory on a cache line's boundary, from torch's allocator.
std::shared_ptr<void> allocate(int64_t bytes);

// A row-major matrix in memory of its own.
template <class T>
class Matrix {
 public:
  Matrix(int64_t rows, int64_t pitch) : memory_(allocate(rows * pitch * sizeof(T))), pitch_(pitch) {}

  T* operator[](int64_t row) const { return static_cast<T*>(memory_.get()) + row * pitch_; }
  int64_t pitch() const { return pitch_; }

 private:
  std::shared_ptr<void> memory_;
  int64_t pitch_;
};

// result[first_row + i, j] (+)= sum over k of left[i, k] * right[k, j]. ATen generates and keeps a kernel for each
// shape, so callers pad their tiles to a few sizes.
struct Product {
  int rows;
  int columns;
  int depth;
  bool accumulate = false;
  int64_t first_row = 0;
  bool batch_invariant = false;  // ATen may order a sum by the shape, so then our own loop runs.
};
void multiply(const Matrix<float>& left, const Matrix<float>& right, const Matrix<float>& result,
              const Product& product);

}  // namespace sdpa_memeff::cpu
