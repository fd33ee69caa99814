// Warpgroup products. One reads its operands when it is issued, and writes its accumulators only when it is waited for.
#include "cuda/ptx/wgmma.cuh"

#include <algorithm>

#include "runtime/machine.h"

namespace sdpa_memeff::ptx {

using namespace emulator;

namespace {

Warpgroup& this_warpgroup() {
  if (machine.device.compute_capability != 90) fail("wgmma exists on sm90a only");
  if (threadIdx.x / 128 >= this_block().warpgroups.size()) fail("wgmma needs a whole warpgroup");
  return this_block().warpgroups[threadIdx.x / 128];
}

// Reads an [extent, 16] operand. Chunk 2 * i + j of a K-major one is half j of row i. Chunk 16 * i + k of an MN-major
// one is rows 8 * i to 8 * i + 7 of column k.
Snapshot read_operand(uint64_t descriptor, Major major, uint32_t extent) {
  const auto field = [&](int first_bit) { return static_cast<uint32_t>(descriptor >> first_bit & 0x3fff) * 16; };
  const uint32_t start = field(0), leading_offset = field(16), stride_offset = field(32), mode = descriptor >> 62;
  if (descriptor & 0x3fffc000'c000c000) fail("descriptor %#lx has a base offset or reserved bits", descriptor);
  if (mode == 0) fail("descriptor %#lx has no swizzle, which the emulator does not model", descriptor);
  const uint32_t width = 256 >> mode;
  std::vector<uint32_t> addresses(2 * extent);
  for (uint32_t chunk = 0; chunk < 2 * extent; ++chunk) {
    uint32_t offset;
    if (major == Major::k) {
      const uint32_t row = chunk / 2;
      offset = row / 8 * stride_offset + row % 8 * width + chunk % 2 * 16;
    } else {
      const uint32_t byte = chunk / 16 * 16, k = chunk % 16;
      offset = byte / width * leading_offset + byte % width + k / 8 * stride_offset + k % 8 * width;
    }
    addresses[chunk] = swizzle(start + offset, width);
  }
  return this_block().shared.read_async(std::move(addresses), "wgmma");
}

void arrange(const Snapshot& operand, Major major, uint16_t* to, int row_stride, int k_stride) {
  this_block().shared.check_unchanged(operand, "wgmma");
  for (int chunk = 0; chunk < std::ssize(operand.chunks); ++chunk) {
    uint16_t* first = major == Major::k ? to + chunk / 2 * row_stride + chunk % 2 * 8 * k_stride
                                        : to + chunk / 16 * 8 * row_stride + chunk % 16 * k_stride;
    const int step = major == Major::k ? k_stride : row_stride;
    for (int i = 0; i < 8; ++i) first[i * step] = operand.chunks[chunk][i];
  }
}

// Calls visit(i, row, column) for elements i and i + 1 of this thread's part of a 64-row matrix.
void for_each_pair(int thread, int columns, const auto& visit) {
  const int row = thread / 32 * 16 + thread % 32 / 4, column = thread % 4 * 2;
  for (int pair = 0; pair < columns / 4; ++pair) visit(2 * pair, row + pair % 2 * 8, column + pair / 2 * 8);
}

void execute(const Product& product) {
  static uint16_t a[64 * 16], b[16 * 256];
  static float d[64 * 256];
  const WgmmaForm& form = product.form;
  const int n = form.n;
  arrange(product.b, form.major_b, b, 1, n);
  arrange(product.a, form.major_a, a, 16, 1);
  if (!form.accumulate) std::fill_n(d, 64 * n, 0.f);
  for (int thread = 0; thread < 128; ++thread) {
    if (product.a.chunks.empty()) {
      const uint32_t* fragment = product.fragments[thread];
      for_each_pair(thread, 16, [&](int i, int row, int k) { std::memcpy(&a[row * 16 + k], &fragment[i / 2], 4); });
    }
    if (!form.accumulate) continue;
    const float* from = product.accumulators[thread];
    for_each_pair(thread, n, [&](int i, int row, int column) { std::memcpy(&d[row * n + column], from + i, 8); });
  }
  multiply_accumulate(form.type, d, a, b, 64, n);
  for (int thread = 0; thread < 128; ++thread) {
    float* to = product.accumulators[thread];
    for_each_pair(thread, n, [&](int i, int row, int column) { std::memcpy(to + i, &d[row * n + column], 8); });
  }
}

}  // namespace

void issue_wgmma(const WgmmaForm& form, float* d, const uint32_t* a) {
  Thread& thread = this_thread();
  Warpgroup& warpgroup = this_warpgroup();
  if (!thread.products_fenced) fail("the first wgmma has no wgmma_fence() before it");
  const size_t position = thread.products_issued++ - warpgroup.products_finished;
  if (position == warpgroup.products.size()) {
    Product& first = warpgroup.products.emplace_back();
    first.form = form;
    first.group = thread.product_groups;
    if (!a) first.a = read_operand(form.a, form.major_a, 64);
    first.b = read_operand(form.b, form.major_b, form.n);
  }
  Product& product = warpgroup.products[position];
  if (product.form != form || product.group != thread.product_groups) {
    fail("the threads of a warpgroup disagree on a wgmma's shape, descriptors or group");
  }
  product.accumulators[thread.index % 128] = d;
  if (a) std::copy_n(a, 4, product.fragments[thread.index % 128]);
  if (++product.threads_issued == 128) wake_all(warpgroup.waiters);
}

void wgmma_fence() {
  this_thread().products_fenced = true;
  __syncwarp();
}

void wgmma_commit() { ++this_thread().product_groups; }

void wgmma_wait(int pending) {
  Warpgroup& warpgroup = this_warpgroup();
  __syncwarp();
  while (!warpgroup.products.empty() && warpgroup.products.front().group < this_thread().product_groups - pending) {
    if (warpgroup.products.front().threads_issued < 128) {
      suspend(warpgroup.waiters, Wait::wgmma);
      continue;
    }
    execute(warpgroup.products.front());
    warpgroup.products.pop_front();
    ++warpgroup.products_finished;
  }
}

}  // namespace sdpa_memeff::ptx
