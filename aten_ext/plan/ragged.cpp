// Plans for calls whose samples differ in length. The host knows only their sum, and perhaps the longest.
#include <stdexcept>

#include "plan/planners.h"

namespace sdpa_memeff::plan {

Problem typical(Problem problem) {
  const Varlen& varlen = problem.varlen;
  if (!varlen) return problem;
  // The mean length over the tokens is at least each of these two. A caller who knows no longest gives all the rows.
  const auto usual = [&](int longest, int rows) {
    const double by_longest = longest < rows ? 1. * longest * longest / rows : 0;
    return static_cast<int>(clamp<double>(larger(1. * rows / problem.batch, by_longest), 1, longest));
  };
  if (varlen.key_starts) problem.keys = usual(problem.keys, varlen.key_rows);
  problem.queries = usual(problem.queries, varlen.query_rows);
  problem.batch = clamp(varlen.query_rows / problem.queries, 1, problem.batch);
  return problem;
}

bool has_uneven_keys(const Problem& problem) {
  const auto pads = [](const ScoreView& view) { return view && view.batch_stride && !view.head_stride; };
  return problem.batch > 1 &&
         (problem.varlen || problem.pages || problem.ranges.batch_stride || pads(problem.mask) || pads(problem.bias));
}

Listing list_tiles(const Problem& problem, Listing::Of of, int rows) {
  const bool of_queries = of == Listing::Of::query_tiles;
  int64_t capacity = int64_t{problem.batch} * ceil_div(of_queries ? problem.queries : problem.most_keys(), rows);
  if (const Varlen& varlen = problem.varlen) {
    capacity = smaller(capacity, int64_t{of_queries ? varlen.query_rows : varlen.key_rows} / rows + problem.batch);
  }
  if (capacity > INT32_MAX / 2) throw std::runtime_error("sdpa_memeff: the call has more than 2^30 tiles of rows");
  return {of, static_cast<int>(capacity), rows};
}

// Each sequence's share is rounded up, which can add one entry for each.
Listing list_splits(const Problem& problem, double wanted_entries, int fewest_keys) {
  return {Listing::Of::key_splits, problem.batch + static_cast<int>(std::ceil(wanted_entries)), fewest_keys};
}

}  // namespace sdpa_memeff::plan
