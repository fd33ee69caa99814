// For each case on standard input, prints both families' plans as a line of JSON. Nothing is allocated or launched.
#include <iostream>
#include <numeric>
#include <sstream>

#include "driver/case.h"
#include "plan/hopper_plan.h"
#include "plan/strip_plan.h"

namespace sdpa_memeff::check {
namespace {

using Fields = std::initializer_list<std::pair<const char*, int64_t>>;

void print(const char* name, Fields fields, const std::string& more = "") {
  std::cout << '"' << name << "\": {" << more;
  for (const char* separator = ""; const auto& [key, value] : fields) {
    std::cout << separator << '"' << key << "\": " << value;
    separator = ", ";
  }
  std::cout << "}, ";
}

// The place of each item, if they are few, and otherwise of the first and last ones.
std::string describe(const plan::Schedule& schedule) {
  constexpr int kShown = 1000;
  std::ostringstream text;
  text << "\"tiles\": " << schedule.tiles << ", \"streams\": " << schedule.streams
       << ", \"section\": " << schedule.section << ", \"last_section\": " << schedule.last_section
       << ", \"blocks\": " << schedule.blocks << ", \"dynamic\": " << schedule.dynamic << ", \"places\": [";
  for (int item = 0; item < schedule.items(); ++item) {
    if (item == kShown) item = larger(item, schedule.items() - kShown);
    text << (item ? ", [" : "[") << schedule.place(item).stream << ", " << schedule.place(item).rank << "]";
  }
  return text.str() + "], ";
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
Packing packing_of(const Case& c) {
  static const int32_t offsets = 0;
  const auto rows = [&](const std::vector<int>& lengths) {
    return std::reduce(lengths.begin(), lengths.end(), c.spare_rows);
  };
  return {&offsets,    &offsets, c.key_counts.empty() ? nullptr : &offsets, rows(c.packed_queries), rows(c.packed_keys),
          c.unverified};
}

void print_hopper_forward(const char* name, const Problem& problem, bool trains, const cuda::Device& device) {
  if (const auto plan = plan::plan_hopper_forward(problem, trains, device)) {
    const plan::ForwardVariant& variant = plan::kForwardVariants[plan->variant];
    print(name,
          {{"head_dim", variant.head_dim},
           {"value_dim", variant.value_dim},
           {"query_tile", variant.query_tile()},
           {"key_tile", variant.key_tile},
           {"resident", variant.blocks},
           {"streamed", variant.streamed},
           {"heads_per_item", plan->heads_per_item},
           {"rows_per_head", plan->rows_per_head},
           {"stages_output", plan->stages_output},
           {"cuts_pieces", plan->cuts_pieces},
           {"summarizes_bias", plan->summarize_bias},
           {"splits", plan->key_splits},
           {"slices", plan->value_slices}},
          describe(plan->schedule));
  }
}

void print_hopper(const BackwardParams& params, const cuda::Device& device, bool deterministic) {
  print_hopper_forward("hopper_forward", params.problem, /*trains=*/false, device);
  print_hopper_forward("hopper_training_forward", params.problem, /*trains=*/true, device);
  if (const auto plan = plan::plan_hopper_backward(params, device, deterministic)) {
    const plan::BackwardVariant& variant = plan::kBackwardVariants[plan->variant];
    print("hopper_backward",
          {{"head_dim", variant.head_dim},
           {"value_dim", variant.value_dim},
           {"query_tile", variant.query_tile},
           {"key_tile", variant.key_tile},
           {"resident", 1},
           {"streamed", variant.streamed()},
           {"slices", plan->slices},
           {"head_splits", plan->head_splits},
           {"query_splits", plan->query_splits},
           {"splits", plan->splits()},
           {"most_key_tiles", plan->most_key_tiles},
           {"owns_streams", plan->owns_streams},
           {"direct_dq", plan->direct_dq},
           {"ordered_dq", plan->ordered_dq},
           {"relays_dq", plan->relays_dq},
           {"stagger", plan->stagger},
           {"summarizes_bias", plan->summarize_bias},
           {"adds_to_bias", plan->bias_grad == plan::BiasGrad::reduced}},
          describe(plan->schedule));
  }
}

void print_portable(const char* name, portable::Pass pass, const portable::Plan& plan) {
  const portable::Variant& variant = plan.variant;
  const portable::Grid& grid = plan.grid;
  print(name, {{"bytes", variant.bytes},
               {"width", variant.width},
               {"streamed", variant.streamed},
               {"shared_bytes", variant.shared_bytes(pass)},
               {"resident", variant.blocks},
               {"rows", variant.rows},
               {"slice", variant.slice},
               {"slices", grid.slices},
               {"splits", grid.splits},
               {"tiles", grid.tiles},
               {"heads", grid.heads},
               {"blocks", grid.blocks()},
               {"heads_per_block", plan.packing.heads}});
}

void print_strips(const BackwardParams& params, const cuda::Device& device) {
  if (const auto plan = portable::plan_strip_forward(params.problem, /*trains=*/true, device)) {
    const portable::StripVariant& variant = portable::kStripForwardVariants[plan->index];
    print("strips", {{"width", variant.width},
                     {"warps", plan->warps},
                     {"most_warps", variant.warps},
                     {"shared_bytes", portable::strip_forward_bytes(variant, plan->warps)},
                     {"splits", plan->grid.splits},
                     {"tiles", plan->grid.tiles},
                     {"heads", plan->grid.heads},
                     {"blocks", plan->grid.blocks()},
                     {"heads_per_block", plan->packing.heads}});
  }
  if (const auto plan = portable::plan_short_backward(params, device)) {
    print("short_backward", {{"warps", plan->warps()}, {"parts", plan->parts}, {"shared_bytes", plan->shared_bytes}});
  }
}

void print_plans(const Case& c) {
  static char present;
  const cuda::Device device{90, c.multiprocessors, 227 * 1024};
  BackwardParams params{{c.dtype, c.batch, c.heads, c.key_heads, c.queries, c.keys, c.head_dim, c.value_dim, c.scale}};
  Problem& problem = params.problem;
  problem.query.head_stride = c.heads > 1 ? c.head_dim : 0;
  problem.band = c.band;
  if (c.packed()) problem.packing = packing_of(c);
  problem.dropout = Dropout::with_probability(c.dropout);
  if (!c.mask.empty()) problem.mask = aligned_view(c, DType::boolean, c.mask_layout);
  if (!c.bias.empty()) problem.bias = aligned_view(c, c.bias_dtype, c.bias_layout);
  if (c.wants('b')) params.grad_bias = problem.bias;
  params.grad_query.data = params.grad_key.data = params.grad_value.data = &present;

  using portable::Pass;
  std::cout << "{";
  print_portable("portable_forward", Pass::forward, portable::plan_forward(problem, device));
  print_portable("portable_dq", Pass::query_gradient, portable::plan_query_gradient(problem));
  print_portable("portable_dkv", Pass::key_gradient, portable::plan_key_gradient(problem, device));
  print_strips(params, c.compute_capability == 90 ? device : cuda::Device{86, c.multiprocessors, 99 * 1024});
  std::string refusal;
  try {
    print_hopper(params, device, c.deterministic);
  } catch (const std::runtime_error& error) {
    refusal = error.what();
  }
  std::cout << "\"refusal\": \"" << refusal << "\"}" << std::endl;
}

}  // namespace
}  // namespace sdpa_memeff::check

int main() {
  using namespace sdpa_memeff::check;
  for (std::string line; std::getline(std::cin, line);) print_plans(parse_cases(line).at(0));
}
