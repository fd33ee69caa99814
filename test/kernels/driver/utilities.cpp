// Checks the back end's entry points other than attention.
#include "driver/verdict.h"

namespace sdpa_memeff::check {
namespace {

Verdict expect_values(const Tensor& actual, const std::function<double(Index)>& expected) {
  const Array values = actual.read();
  Verdict verdict;
  for_each_index(values.sizes, [&](Index i) {
    if (values[i] == expected(i) || !verdict.faults.empty()) return;
    verdict.faults = format("\n  [%d, %d, %d, %d] is %g, not %g", i[0], i[1], i[2], i[3], values[i], expected(i));
  });
  if (!actual.surroundings_intact()) verdict.faults += "\n  memory beside the result was written";
  return verdict;
}

Verdict verify_packed_mask(const Case& c, const Call& call) {
  if (c.mask.empty()) throw std::runtime_error("op=pack needs a mask");
  Buffer packed(call.packed_mask_bytes(), c.exact);
  call.pack_mask(packed);
  const Bytes bytes = packed.read();
  const Array mask = call.inputs.at("mask").read();
  Verdict verdict;
  size_t bit = 0;
  for_each_index({mask.sizes[0], mask.sizes[1], mask.sizes[2], round_up(c.keys, 128)}, [&](Index i) {
    const bool actual = bytes.at(bit / 8) >> bit % 8 & 1, expected = i[3] < c.keys && mask[i];
    ++bit;
    if (actual == expected || !verdict.faults.empty()) return;
    verdict.faults = format("\n  bit [%d, %d, %d, %d] is %d", i[0], i[1], i[2], i[3], actual);
  });
  if (!packed.margins_intact()) verdict.faults += "\n  memory beside the result was written";
  return verdict;
}

}  // namespace

Verdict verify_utility(const Case& c, Call& call) {
  if (c.operation == "pack") return verify_packed_mask(c, call);
  if (c.operation == "uniforms") {
    const Range rows = {c.span, c.span + c.queries};
    const Tensor uniforms(DType::f32, {c.batch, c.heads, c.queries, c.keys}, {}, c.exact);
    cuda::fill_dropout_uniforms(uniforms.stats(false).data, c.batch * c.heads, rows, c.keys, call.problem().dropout,
                                nullptr);
    const DropoutStream stream(dropout_of(c));
    return expect_values(uniforms,
                         [&](Index i) { return stream.uniform(i[0] * c.heads + i[1], rows.begin + i[2], i[3]); });
  }
  if (c.mask.empty() && c.bias.empty()) throw std::runtime_error("op=copy needs a mask or a bias");
  const Tensor& from = call.inputs.at(c.mask.empty() ? "bias" : "mask");
  const auto [batch, heads, queries, keys] = from.sizes();
  const Tensor to(from.scores().dtype, {batch, heads, queries, round_up(keys, 8)}, {}, c.exact);
  cuda::copy_scores(from.scores(), to.scores(), batch, heads, queries, keys, nullptr);
  const Array original = from.read();
  return expect_values(to, [&](Index i) { return i[3] < from.sizes()[3] ? original[i] : 0; });
}

}  // namespace sdpa_memeff::check
