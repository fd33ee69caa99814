#include "cpu/attention.h"
#include "cpu/runtime.h"

namespace sdpa_memeff::cpu {

// One score at a time, straight from the stream's definition, so that tests can hold the tiled draws against it.
void fill_dropout_uniforms(float* uniforms, int64_t batch_heads, Range queries, int keys, const Dropout& dropout) {
  const DropoutStream stream(dropout);
  const int rows = queries.end - queries.begin;
  for_each_task(batch_heads * rows, [&] {
    return [&](int64_t row) {
      const auto batch_head = static_cast<uint32_t>(row / rows);
      const int query = queries.begin + static_cast<int>(row % rows);
      for (int key = 0; key < keys; ++key) uniforms[row * keys + key] = stream.uniform(batch_head, query, key);
    };
  });
}

}  // namespace sdpa_memeff::cpu
