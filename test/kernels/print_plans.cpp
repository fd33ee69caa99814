// For each case on standard input, prints its plans as a line of JSON. Nothing is allocated or launched.
#include <iostream>
#include <numeric>

#include "driver/case.h"

namespace sdpa_memeff::check {
namespace {

// The place of each item, if they are few, and otherwise of the first and last ones.
std::string places(const Schedule& schedule) {
  constexpr int kShown = 1000;
  const int items = schedule.tiles * schedule.slots;
  std::string text;
  for (int item = 0; item < items; ++item) {
    if (item == kShown) item = larger(item, items - kShown);
    const auto [slot, rank] = schedule.place(item, schedule.tiles);
    text += (item ? ", [" : "[") + std::to_string(slot) + ", " + std::to_string(rank) + "]";
  }
  return "[" + text + "]";
}

ScoreView aligned_view(const Case& c, DType dtype, const ScoreLayout& layout) {
  alignas(16) static char memory[64];
  const int64_t sizes[] = {c.batch, c.heads, c.queries, c.keys};
  int64_t strides[4] = {}, stride = 1;
  for (int axis = 3; axis >= 0; --axis) {
    if (sizes[axis] == 1 || layout.shape.find("bhqk"[axis]) == std::string::npos) continue;
    strides[axis] = stride;
    stride = round_up<int64_t>(stride * sizes[axis], 8);
  }
  return {memory + layout.offset * size_of(dtype), dtype, strides[0], strides[1], strides[2], strides[3]};
}

// The planners may not read the offsets, which are on the GPU.
Varlen packing_of(const Case& c) {
  static const int32_t offsets = 0;
  const auto rows = [&](const std::vector<int>& lengths) {
    return std::reduce(lengths.begin(), lengths.end(), c.spare_rows);
  };
  return {&offsets,    &offsets, c.key_counts.empty() ? nullptr : &offsets, rows(c.packed_queries), rows(c.packed_keys),
          c.unverified};
}

std::string plans_of(const Case& c) {
  static char present, elsewhere;
  static const float number = 0;
  static const Range range{};
  static const int32_t entry = 0;
  Problem problem{c.dtype, c.batch,    c.heads,     c.key_heads,         c.queries,
                  c.keys,  c.head_dim, c.value_dim, {c.scale, c.softcap}};
  problem.query = problem.key = problem.value = {.data = &present, .head_stride = c.heads > 1 ? c.head_dim : 0};
  if (!c.latent) problem.value.data = &elsewhere;
  problem.band = c.band;
  problem.batch_invariant = c.batch_invariant;
  if (!c.alibi.empty()) problem.score.alibi = {&number};
  if (c.sinks) problem.sinks = {&number};
  if (!c.ranges.empty()) problem.ranges = {&range, c.shares_ranges ? 0 : c.queries};
  if (c.page) problem.pages = {.table = &entry, .width = ceil_div(c.keys, c.page), .size = c.page};
  if (c.packed()) problem.varlen = packing_of(c);
  problem.dropout = Dropout::with_probability(c.dropout);
  if (!c.mask.empty()) problem.mask = aligned_view(c, DType::boolean, c.mask_layout);
  if (!c.bias.empty()) problem.bias = aligned_view(c, c.bias_dtype, c.bias_layout);

  const plan::Target target = c.target({c.compute_capability, c.multiprocessors, c.shared_memory()});
  std::string text = plan::describe(problem, c.saves_logsumexp, c.wants('b'), target);
  text.pop_back();
  const plan::ForwardPlan forward = plan::plan_forward(problem, c.saves_logsumexp, target);
  if (const auto* hopper = std::get_if<plan::HopperForward>(&forward)) {
    text += ", \"forward_places\": " + places(hopper->schedule);
  }
  if (c.saves_logsumexp) {
    const auto hopper =
        plan::plan_backward(
            {.problem = problem, .grad_query = problem.query, .grad_bias = c.wants('b') ? problem.bias : ScoreView{}},
            target)
            .hopper;
    if (hopper) text += ", \"backward_places\": " + places(hopper->schedule);
  }
  return text + "}";
}

}  // namespace
}  // namespace sdpa_memeff::check

int main() {
  using namespace sdpa_memeff::check;
  for (std::string line; std::getline(std::cin, line);) {
    try {
      std::cout << plans_of(parse_cases(line).at(0)) << std::endl;
    } catch (const std::runtime_error& error) {
      std::cout << "{\"refusal\": \"" << error.what() << "\"}" << std::endl;
    }
  }
}
