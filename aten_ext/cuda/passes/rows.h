// A tensor of rows together with its sizes.
#pragma once

#include "core/params.h"

namespace sdpa_memeff::passes {

struct RowTensor {
  RowView view;
  int batch;
  int heads;
  int rows;
  int channels;
};

// Packed sequences count as one sample, and so does each page.
inline RowTensor like_queries(const Problem& problem, const RowView& view, int channels) {
  const Varlen& varlen = problem.varlen;
  return {view, varlen ? 1 : problem.batch, problem.heads, varlen ? varlen.query_rows : problem.queries, channels};
}

inline RowTensor like_keys(const Problem& problem, const RowView& view, int channels) {
  if (problem.pages) return {view, problem.pages.count, problem.key_heads, problem.pages.size, channels};
  const Varlen& varlen = problem.varlen;
  return {view, varlen ? 1 : problem.batch, problem.key_heads, varlen ? varlen.key_rows : problem.keys, channels};
}

}  // namespace sdpa_memeff::passes
