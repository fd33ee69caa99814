// The ops behind sdpa_memeff.explain(), which follow a call up to its launch.
#include <torch/library.h>

#include "ops/folding.h"
#include "ops/launch.h"
#include "ops/masks.h"
#include "ops/routing.h"
#include "ops/staging.h"
#include "ops/switch.h"

namespace sdpa_memeff::ops {
namespace {

// Ours, the reason, the copies, and the plans as plan::describe gives them.
using Explanation = std::tuple<bool, std::string, std::vector<std::string>, std::string>;
constexpr const char* kExplanationSchema = "(bool, str, str[], str)";

Explanation explain_ours(const Call& unfolded, c10::SymIntArrayRef leading, bool trains, const char* reason) {
  const Folding folding(unfolded, leading);
  if (!folding.can_fold()) return explain_ours(folding.unbind().front(), leading.slice(1), trains, reason);
  Call call = folding.fold();
  const OnDevice backend(call.query.device());
  std::vector<std::string> copies;
  for (const auto& [name, member] : {std::pair{"query", &Call::query},
                                     {"key", &Call::key},
                                     {"value", &Call::value},
                                     {"attn_mask", &Call::mask},
                                     {"attn_mask", &Call::bias}}) {
    if ((call.*member).defined() && !(call.*member).is_alias_of(unfolded.*member)) {
      copies.push_back(c10::str(name, " is copied to bring it to shape ", (call.*member).sizes()));
    }
  }
  const bool needs_grad_bias = call.bias.defined() && needs_gradient(call.bias);
  if (call.bias.defined() && needs_padding(call.bias)) {
    call.bias = empty_aligned_like(*backend, unexpanded(call.bias));
    copies.push_back(c10::str("attn_mask is padded to aligned rows, at shape ", call.bias.sizes()));
  }

  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Sizes sizes = check_call(call);
  if (!has_work(call, sizes)) return {true, reason, copies, "{}"};
  for (const auto& [name, tensor] : {std::pair{"query", &call.query}, {"key", &call.key}, {"value", &call.value}}) {
    if (Staging::width(*tensor) != tensor->size(3)) {
      copies.push_back(c10::str(name, " is padded to head dim ", Staging::width(*tensor)));
    } else if (Staging::needs_copy(*tensor)) {
      copies.push_back(c10::str(name, " is copied to dense, aligned rows"));
    }
  }
  Staging staging(*backend, call.packed());
  const Problem problem = staging.problem(call, sizes, Dropout::with_probability(call.dropout_p));
  return {true, reason, copies,
          backend->describe(with_shared_heads_merged(problem, trains), trains, needs_grad_bias, call.deterministic)};
}

Explanation explain_sdpa(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& attn_mask, double dropout_p, bool is_causal,
                         std::optional<double> scale, bool enable_gqa) {
  const UserCall call{query, key, value, or_undefined(attn_mask), dropout_p, is_causal, scale, enable_gqa};
  const auto [route, leading] = foresee_route(call, is_enabled());
  if (!route.ours) return {false, route.reason, {}, "{}"};
  return explain_ours(call.as_call(), leading, call.may_need_gradients(), route.reason);
}

void explain_attend(const c10::OperatorHandle& op, c10::Stack* stack) {
  const Arguments arguments(op, *stack);
  const Call call = unbox_call(arguments);
  at::SymDimVector leading = check_unfolded_call(call, arguments["enable_gqa"].toBool());
  while (leading.size() < 2) leading.insert(leading.begin(), 1);
  std::apply([&](const auto&... parts) { give_results(arguments, *stack, parts...); },
             explain_ours(call, leading, arguments.want_gradient() && !call.paged(), /*reason=*/""));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sdpa_memeff, library) {
  library.def(c10::str("explain(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, "
                       "bool is_causal, float? scale, bool enable_gqa) -> ",
                       kExplanationSchema)
                  .c_str(),
              TORCH_FN(explain_sdpa));
  library.def(c10::str("explain_attend(", declare<Call>(), ", *, bool enable_gqa) -> ", kExplanationSchema).c_str(),
              torch::CppFunction::makeFromBoxedFunction<explain_attend>());
}

}  // namespace sdpa_memeff::ops
