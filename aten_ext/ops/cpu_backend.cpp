#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

#include <mutex>

#include "cpu/attention.h"
#include "cpu/simd.h"
#include "ops/backend.h"
#include "ops/quiet.h"

namespace sdpa_memeff::ops {
namespace {

at::Tensor host_scalar(uint64_t value) {
  at::Tensor scalar = at::detail::empty_cpu({}, at::kLong);
  *scalar.mutable_data_ptr<int64_t>() = static_cast<int64_t>(value);
  return scalar;
}

class CpuBackend final : public Backend {
 public:
  int compute_capability() const override { return 0; }

  at::Tensor empty(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) const override {
    return at::detail::empty_strided_cpu(sizes, strides, dtype);
  }

  // The CPU's generator has no offset, so each call takes a seed of its own from it.
  RandomState draw(bool has_dropout) const override {
    if (!has_dropout) return host_random_state(0, 0);
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const std::lock_guard lock(generator.mutex());
    return host_random_state(generator.get<at::CPUGeneratorImpl>()->random64(), 0);
  }

  std::optional<uint64_t> generator_fingerprint() const override {
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const std::lock_guard lock(generator.mutex());
    at::mt19937 copy = generator.get<at::CPUGeneratorImpl>()->engine();
    const uint64_t high = copy();
    return high << 32 | copy();
  }

  void forward(const ForwardParams& params) const override { cpu::forward(params); }
  void backward(const BackwardParams& params, bool) const override { cpu::backward(params); }
  void fill_uniforms(float* uniforms, int64_t batch_heads, Range queries, int keys,
                     const Dropout& dropout) const override {
    cpu::fill_dropout_uniforms(uniforms, batch_heads, queries, keys, dropout);
  }
  void copy_scores(const at::Tensor& from, const at::Tensor& to) const override { to.copy_(from); }
  void pack_mask(const ScoreView& from, uint32_t* to, int batch, int heads, int queries, int keys) const override {
    cpu::pack_mask(from, to, batch, heads, queries, keys);
  }
  std::string describe(const Problem&, bool, bool, bool) const override {
    return c10::str(R"({"forward": {"kernel": "cpu", "query_tile": )", cpu::kQueryTile, R"(, "key_tile": )",
                    cpu::kKeyTile, "}}");
  }

  // PyTorch exports only its whole CPU chooser, which warns and throws when nothing is left to choose.
  bool stock_accepts(plan::StockBackend backend, const UserCall& call) const override {
    if (backend != plan::StockBackend::flash) return false;
    const QuietScope quiet;
    try {
      return at::native::_fused_sdp_choice_cpp(call.query, call.key, call.value, if_defined(call.mask), call.dropout_p,
                                               call.is_causal, call.scale, call.enable_gqa) ==
             static_cast<int64_t>(at::SDPBackend::flash_attention);
    } catch (const c10::Error&) {
      return false;
    }
  }
};

}  // namespace

RandomState host_random_state(uint64_t seed, uint64_t offset) {
  return {host_scalar(seed), host_scalar(offset | kOffsetMark)};
}

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

}  // namespace sdpa_memeff::ops
