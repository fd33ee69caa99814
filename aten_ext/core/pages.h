// Where the keys of a paged cache are. K and V are then [page, key_head, row in the page, channel].
#pragma once

#include "core/divisor.h"

namespace sdpa_memeff {

struct Pages {
  const int32_t* table = nullptr;  // [batch, width], with dense rows: each sequence's pages, in order.
  int64_t batch_stride = 0;
  int width = 0;
  int count = 0;  // Of the pages in the cache.
  Divisor size;   // Rows in a page.

  struct Slot {
    int page;  // Negative if the table has no such entry, or one outside the cache. The key and its value are then NaN.
    int row;
  };

  // `key` counts from the table's start, so it includes Sequence::key_start.
  SDPA_HOST_DEVICE Slot find(int batch, int key) const {
    const int entry = size.quotient(key);
    const int page = entry < width ? table[batch * batch_stride + entry] : -1;
    return {page < count ? page : -1, key - entry * size};
  }
  SDPA_HOST_DEVICE explicit operator bool() const { return table != nullptr; }
};

}  // namespace sdpa_memeff
