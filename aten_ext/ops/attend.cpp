// sdpa_memeff::attend is the private attention op for inputs of any rank, and what attention() and mask objects call.
// It runs at trace time too, so it uses symbolic sizes only.
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include "ops/backend.h"
#include "ops/checks.h"
#include "ops/folding.h"
#include "ops/masks.h"
#include "ops/python_hooks.h"

namespace sdpa_memeff::ops {
namespace {

struct AttendOptions {
  bool wants_logsumexp;
  bool on_pytorch;  // For a device that we have no kernels for.
};

// The output, and the logsumexp with a last dimension of size 1 if it is wanted.
using Results = c10::SmallVector<at::Tensor, 2>;

// A slice would guard on a symbolic length, which torch.export refuses.
at::Tensor without_padding(const at::Tensor& logsumexp, const c10::SymInt& queries) {
  if (surely_same(logsumexp.sym_size(2), queries)) return logsumexp;
  if (!queries.is_symbolic()) return logsumexp.slice_symint(2, 0, queries);
  return logsumexp.index_select(2, at::arange(queries, logsumexp.options().dtype(at::kLong)));
}

Results attend_folded(const Folding& folding, const AttendOptions& options) {
  static const c10::OperatorHandle op = find_op("sdpa_memeff::attention");
  Call call = folding.fold();
  call.packed_logsumexp = call.packed();
  if (call.bias.defined() && !options.on_pytorch && has_kernels_for(call.bias)) call.bias = align(call.bias);
  c10::Stack stack;
  box(stack, call);
  stack.emplace_back(options.wants_logsumexp);
  if (options.on_pytorch) {
    call_python("sdpa_memeff::attention_on_pytorch", stack);
  } else {
    op.callBoxed(stack);
  }
  Results results{folding.unfold(stack[0].toTensor())};
  if (!options.wants_logsumexp) return results;
  results.push_back(folding.unfold(without_padding(stack[1].toTensor(), call.query.sym_size(2)).unsqueeze(3)));
  return results;
}

Results attend_any_rank(Call call, c10::SymIntArrayRef leading, const AttendOptions& options) {
  const Folding folding(std::move(call), leading);
  if (folding.can_fold()) return attend_folded(folding, options);

  std::array<std::vector<at::Tensor>, 2> parts;
  for (Call& sample : folding.unbind()) {
    const Results results = attend_any_rank(std::move(sample), leading.slice(1), options);
    for (size_t place = 0; place < results.size(); ++place) parts[place].push_back(results[place]);
  }
  Results results{at::stack(parts[0])};
  if (options.wants_logsumexp) results.push_back(at::stack(parts[1]));
  return results;
}

void attend_op(const c10::OperatorHandle& op, c10::Stack* stack) {
  const Arguments arguments(op, *stack);
  const AttendOptions options{arguments["wants_logsumexp"].toBool(), arguments["on_pytorch"].toBool()};
  Call call = unbox_call(arguments);
  at::SymDimVector leading = check_unfolded_call(call, arguments["enable_gqa"].toBool());

  // Callers rely on the layout: the heads lie inside the rows, but past four dimensions a mask or a bias makes the
  // output contiguous. A lone leading axis therefore has to be the heads.
  const size_t axes = leading.size();
  const bool is_contiguous = axes > 2 && (call.mask.defined() || call.bias.defined());
  while (leading.size() < 2) leading.insert(leading.begin(), 1);
  Results results = attend_any_rank(std::move(call), leading, options);
  for (at::Tensor& result : results) {
    for (size_t added = axes; added < 2; ++added) result = result.squeeze(0);
    if (is_contiguous) result = result.contiguous();
  }
  // A copy, because the backward pass reads the original, whose rows are padded.
  if (options.wants_logsumexp) results[1] = results[1].squeeze(-1).clone(at::MemoryFormat::Contiguous);
  give_results(arguments, *stack, c10::List<at::Tensor>(at::TensorList(results)));
}

// Only programs that version 0.1.0 exported call this.
at::Tensor align_bias(const at::Tensor& bias) {
  check_storage_if_plain("bias", bias);
  return bias.dim() <= 4 && has_kernels_for(bias) ? align(bias) : bias;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sdpa_memeff, library) {
  library.def(c10::str("attend(", declare<Call>(),
                       ", *, bool enable_gqa, bool wants_logsumexp=False, bool on_pytorch=False) -> Tensor[]")
                  .c_str(),
              {at::Tag::nondeterministic_seeded, at::Tag::pt2_compliant_tag});
  library.def(
      c10::str("attention_on_pytorch(", declare<Call>(), ", *, bool wants_logsumexp) -> (Tensor, Tensor?)").c_str());
  library.def("align_bias(Tensor(a) bias) -> Tensor(a)");
  using enum c10::DispatchKey;
  for (const c10::DispatchKey key : {CompositeImplicitAutograd, FuncTorchBatchedDecomposition, Functionalize}) {
    implement<attend_op>(library, "attend", {key});
    library.impl("align_bias", torch::dispatch(key, TORCH_FN(align_bias)));
  }
}

}  // namespace sdpa_memeff::ops
