// Plans as JSON, for explain(), the tests and `tools/benchmark tune`.
#include <charconv>
#include <stdexcept>

#include "plan/plan.h"

namespace sdpa_memeff::plan {
namespace {

// In the order of their enums.
constexpr const char* kKernels[] = {"decode",         "hopper_forward",  "portable_forward",
                                    "short_backward", "hopper_backward", "portable_backward",
                                    "portable_dq",    "portable_dkv",    "portable_dbias"};
constexpr const char* kArithmetics[] = {"native", "tf32", "tf32x3", "bf16x2", "bf16x3", "fp16x2_if_accurate"};
constexpr const char* kEpilogues[] = {"direct", "staged", "split_k", "lse_low"};
constexpr const char* kDqModes[] = {"none",           "direct", "block_sum",    "reduce",
                                    "reduce_ordered", "fused",  "fused_ordered"};
constexpr const char* kListings[] = {"nothing", "query_tiles", "key_tiles", "key_splits"};
constexpr const char* kBiasGradModes[] = {"none", "stored", "reduced", "delegated"};

struct Field {
  std::string text;

  Field(const char* name, const std::string& json) : text('"' + std::string(name) + "\": " + json) {}
  Field(const char* name, int64_t number) : Field(name, std::to_string(number)) {}
  template <class Enum, size_t kCount>
  Field(const char* name, Enum value, const char* const (&names)[kCount])
      : Field(name, '"' + std::string(names[static_cast<int>(value)]) + '"') {}
};

std::string object(std::initializer_list<Field> fields) {
  std::string text;
  for (const Field& field : fields) text += (text.empty() ? "{" : ", ") + field.text;
  return text + "}";
}

int64_t scores_per_row(const BiasSummary& summary) { return summary.wanted ? std::lround(summary.scores_per_row) : 0; }

std::string json(const Schedule& schedule) {
  return object({{"tiles", schedule.tiles},
                 {"slots", schedule.slots},
                 {"section", schedule.section},
                 {"last_section", schedule.last_section},
                 {"blocks", schedule.blocks},
                 {"dynamic", schedule.dynamic}});
}

std::string json(const Grid& grid) {
  return object({{"slices", grid.slices},
                 {"splits", grid.splits},
                 {"tiles", grid.tiles},
                 {"heads", grid.heads},
                 {"blocks", grid.blocks()},
                 {"listed", grid.listing.of, kListings}});
}

std::string json(const HopperForward& plan) {
  const ForwardVariant& variant = kForwardVariants[plan.variant];
  return object({{"kernel", Kernel::hopper_forward, kKernels},
                 {"variant", plan.variant},
                 {"common", plan.common},
                 {"query_tile", variant.query_tile()},
                 {"key_tile", variant.key_tile},
                 {"head_dim", variant.head_dim},
                 {"value_dim", variant.value_dim},
                 {"chunked", variant.chunked},
                 {"resident", variant.blocks},
                 {"arithmetic", plan.arithmetic, kArithmetics},
                 {"epilogue", plan.epilogue, kEpilogues},
                 {"heads_per_item", plan.heads_per_item},
                 {"splits", plan.key_splits},
                 {"slices", plan.value_slices},
                 {"page_box", plan.page_box},
                 {"listed", plan.listing.of, kListings},
                 {"bias_summary", scores_per_row(plan.bias_summary)},
                 {"schedule", json(plan.schedule)}});
}

std::string json(const HopperBackward& plan) {
  const BackwardVariant& variant = kBackwardVariants[plan.variant];
  return object({{"kernel", Kernel::hopper_backward, kKernels},
                 {"variant", plan.variant},
                 {"common", plan.common},
                 {"lean", plan.lean},
                 {"by_gradient", variant.by_gradient()},
                 {"query_tile", variant.query_tile},
                 {"key_tile", variant.key_tile},
                 {"head_dim", variant.head_dim},
                 {"value_dim", variant.value_dim},
                 {"chunked", variant.chunked()},
                 {"arithmetic", plan.arithmetic, kArithmetics},
                 {"dq", plan.dq, kDqModes},
                 {"bias_grad", plan.bias_grad, kBiasGradModes},
                 {"head_splits", plan.head_splits},
                 {"query_splits", plan.query_splits},
                 {"slices", plan.slices},
                 {"stagger", plan.stagger},
                 {"aligns_windows", plan.aligns_windows},
                 {"listed", plan.listing.of, kListings},
                 {"bias_summary", scores_per_row(plan.bias_summary)},
                 {"schedule", json(plan.schedule)}});
}

std::string json(const Decode& plan) {
  const StripVariant& variant = kDecodeVariants[plan.index];
  return object({{"kernel", Kernel::decode, kKernels},
                 {"variant", plan.index},
                 {"common", plan.common},
                 {"query_tile", kStrip},
                 {"key_tile", kStrip},
                 {"head_dim", variant.width},
                 {"shared_bytes", variant.decode_bytes(plan.warps)},
                 {"arithmetic", plan.arithmetic, kArithmetics},
                 {"warps", plan.warps},
                 {"heads_per_block", plan.gqa.heads},
                 {"grid", json(plan.grid)}});
}

std::string json(const ShortBackward& plan) {
  return object({{"kernel", Kernel::short_backward, kKernels},
                 {"variant", plan.index},
                 {"common", plan.common},
                 {"arithmetic", plan.arithmetic, kArithmetics},
                 {"warps", plan.warps()},
                 {"parts", plan.parts},
                 {"shared_bytes", plan.shared_bytes}});
}

template <class Pass>
std::string json(Kernel kernel, const PortableKernel& plan, const Pass& pass) {
  const bool transposed = kernel == Kernel::portable_backward || kernel == Kernel::portable_dkv;
  return object({{"kernel", kernel, kKernels},
                 {"variant", plan.index},
                 {"query_tile", transposed ? plan.variant.columns : plan.variant.rows},
                 {"key_tile", transposed ? plan.variant.rows : plan.variant.columns},
                 {"head_dim", plan.variant.slice},
                 {"chunked", plan.variant.chunked},
                 {"resident", plan.variant.blocks},
                 {"arithmetic", pass.arithmetic, kArithmetics},
                 {"heads_per_block", plan.gqa.heads},
                 {"bias_summary", scores_per_row(pass.bias_summary)},
                 {"grid", json(plan.grid)}});
}

std::string json(const PortableForward& plan) { return json(Kernel::portable_forward, plan.kernel, plan); }

// The attention kernels, in the order of their launches.
std::string json(const BackwardPlan& plan) {
  std::string list;
  const auto add = [&](const std::string& kernel) { list += (list.empty() ? "" : ", ") + kernel; };
  if (plan.short_backward) add(json(*plan.short_backward));
  if (plan.hopper_refine_lse) add(json(*plan.hopper_refine_lse));
  if (plan.hopper) add(json(*plan.hopper));
  if (const auto& portable = plan.portable) {
    if (portable->refine_lse) add(json(Kernel::portable_forward, *portable->refine_lse, *portable));
    if (portable->fused) add(json(Kernel::portable_backward, *portable->fused, *portable));
    if (portable->dq) add(json(Kernel::portable_dq, *portable->dq, *portable));
    if (portable->dkv) add(json(Kernel::portable_dkv, *portable->dkv, *portable));
    if (const auto& dbias = portable->dbias) {
      add(object({{"kernel", Kernel::portable_dbias, kKernels}, {"variant", dbias->index}, {"splits", dbias->splits}}));
    }
  }
  return "[" + list + "]";
}

}  // namespace

std::optional<Forced> Forced::parse(std::string_view name) {
  if (name.empty()) return {};
  const size_t colon = smaller(name.find(':'), name.size());
  for (size_t index = 0; index < std::size(kKernels); ++index) {
    if (name.substr(0, colon) != kKernels[index]) continue;
    Forced forced{static_cast<Kernel>(index)};
    if (colon == name.size() || std::from_chars(&name[colon] + 1, name.end(), forced.variant).ec == std::errc{}) {
      return forced;
    }
  }
  throw std::invalid_argument("sdpa_memeff: there is no kernel named " + std::string(name));
}

std::string describe(const Problem& problem, bool trains, bool needs_grad_bias, const Target& target) {
  // A gradient is laid out like its input, as far as a plan cares.
  const BackwardParams params{.problem = problem,
                              .grad_query = problem.query,
                              .grad_key = problem.key,
                              .grad_value = problem.value,
                              .grad_bias = needs_grad_bias ? problem.bias : ScoreView{}};
  return object(
      {{"forward", std::visit([](const auto& plan) { return json(plan); }, plan_forward(problem, trains, target))},
       {"backward", json(trains ? plan_backward(params, target) : BackwardPlan{})}});
}

}  // namespace sdpa_memeff::plan
