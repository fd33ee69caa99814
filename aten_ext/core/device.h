// What a plan depends on in a GPU.
#pragma once

namespace sdpa_memeff {

struct Device {
  int compute_capability;  // 90 for sm90.
  int multiprocessors;
  int shared_memory;  // Bytes that one block may opt in to.
};

}  // namespace sdpa_memeff
