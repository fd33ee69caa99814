#include <algorithm>

#include "cpu/attention.h"
#include "cpu/runtime.h"

namespace sdpa_memeff::cpu {
namespace {

constexpr int kEntriesPerTask = 1 << 15;

uint32_t pack_word(const uint8_t* entries, int64_t stride, int count) {
  uint32_t word = 0;
  for (int bit = 0; bit < count; ++bit) word |= uint32_t{entries[bit * stride] != 0} << bit;
  return word;
}

}  // namespace

void pack_mask(const ScoreView& from, uint32_t* to, int batch, int heads, int queries, int keys) {
  const int words = bit_words(keys);
  const auto pack_row = [&](int64_t row) {
    const int64_t batch_head = row / queries;
    const uint8_t* entries =
        static_cast<const uint8_t*>(from.data) + from.offset(batch_head / heads, batch_head % heads, row % queries, 0);
    uint32_t* packed = to + row * words;
    for (int key = 0; key < keys; key += 32) {
      packed[key / 32] = pack_word(entries + key * from.key_stride, from.key_stride, smaller(keys - key, 32));
    }
    std::fill(packed + ceil_div(keys, 32), packed + words, 0);
  };
  const int64_t rows = int64_t{batch} * heads * queries, rows_per_task = ceil_div(kEntriesPerTask, keys);
  for_each_task(ceil_div(rows, rows_per_task), [&] {
    return [&](int64_t task) {
      for (int64_t row = task * rows_per_task; row < smaller((task + 1) * rows_per_task, rows); ++row) pack_row(row);
    };
  });
}

}  // namespace sdpa_memeff::cpu
