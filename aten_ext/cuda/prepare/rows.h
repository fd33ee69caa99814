// A tensor of rows together with its sizes.
#pragma once

#include "core/params.h"

namespace sdpa_memeff::prepare {

struct Rows {
  RowView view;
  int batch;
  int heads;
  int rows;
  int channels;
};

// Packed sequences count as one sample.
inline Rows like_queries(const Problem& problem, const RowView& view, int channels) {
  const Packing& packing = problem.packing;
  return {view, packing ? 1 : problem.batch, problem.heads, packing ? packing.query_rows : problem.queries, channels};
}

inline Rows like_keys(const Problem& problem, const RowView& view, int channels) {
  const Packing& packing = problem.packing;
  return {view, packing ? 1 : problem.batch, problem.key_heads, packing ? packing.key_rows : problem.keys, channels};
}

}  // namespace sdpa_memeff::prepare
