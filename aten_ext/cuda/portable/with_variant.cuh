// From a plan's row of a variant table to template arguments.
#pragma once

#include "plan/features.h"

namespace sdpa_memeff::portable {

// Calls function.template operator()<index, dtype>(). This is what instantiates every row, for each dtype of its size.
template <const auto& kTable, int kIndex = 0, class Function>
void with_variant(int index, DType dtype, Function function) {
  if constexpr (kIndex + 1 < sizeof(kTable) / sizeof(kTable[0])) {
    if (index != kIndex) return with_variant<kTable, kIndex + 1>(index, dtype, function);
  }
  with_dtype(dtype, [&]<DType kType>() {
    if constexpr (size_of(kType) == plan::element_bytes(kTable[kIndex].features))
      function.template operator()<kIndex, kType>();
  });
}

}  // namespace sdpa_memeff::portable
