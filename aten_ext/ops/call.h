// One attention call in torch's terms. Its one list of arguments gives the private ops their schemas, and through
// those Python's view of a call.
#pragma once

#include <array>
#include <cmath>
#include <optional>
#include <tuple>

#include "core/score_mod.h"
#include "ops/tensors.h"

namespace sdpa_memeff::ops {

// An op's argument: how its schema declares it, and the member that holds it. None is an undefined tensor.
template <class Struct, class Value>
struct Field {
  const char* declaration;
  Value Struct::* member;
};

// What every op comes down to. Exported programs hold the arguments, so a new one goes last and has a default.
struct Call {
  at::Tensor query;  // [batch, heads, queries, head_dim]; when packed, [1, heads, rows, head_dim].
  at::Tensor key;    // [batch, key_heads, keys, head_dim]; when paged, [pages, key_heads, page_size, head_dim].
  at::Tensor value;  // [batch, key_heads, keys, value_dim]
  at::Tensor mask;   // Bool or bits. It and the bias each broadcast to [batch or sequences, heads, queries, keys].
  at::Tensor bias;
  at::Tensor query_starts;  // See Varlen.
  at::Tensor key_starts;
  at::Tensor key_counts;
  std::optional<c10::SymInt> max_queries;  // Bounds on the packed lengths, if they are known.
  std::optional<c10::SymInt> max_keys;
  std::optional<c10::SymInt> before;  // How far a query sees on either side of its diagonal.
  std::optional<c10::SymInt> after;
  bool bottom_right = false;
  double dropout_p = 0;
  std::optional<double> scale;
  bool unverified = false;  // The bounds are the caller's word, and may be too small.
  at::Tensor key_ranges;    // int32 that broadcasts to [batch, 1, queries, 2]: each query's first key, and the end.
  std::optional<double> softcap;
  at::Tensor alibi_slopes;        // Broadcasts to [batch or sequences, heads].
  at::Tensor sinks;               // Broadcasts to [batch, heads]. Packed sequences share theirs.
  at::Tensor block_table;         // See Pages.
  bool packed_logsumexp = false;  // That of packed sequences is [1, heads, rows], not [sequences, heads, longest].
  bool deterministic = false;     // The gradients repeat bit for bit, whatever PyTorch's flag says.

  static constexpr std::tuple kFields{
      Field{"Tensor query", &Call::query},
      Field{"Tensor key", &Call::key},
      Field{"Tensor value", &Call::value},
      Field{"Tensor? mask=None", &Call::mask},
      Field{"Tensor? bias=None", &Call::bias},
      Field{"Tensor? query_starts=None", &Call::query_starts},
      Field{"Tensor? key_starts=None", &Call::key_starts},
      Field{"Tensor? key_counts=None", &Call::key_counts},
      Field{"SymInt? max_queries=None", &Call::max_queries},
      Field{"SymInt? max_keys=None", &Call::max_keys},
      Field{"SymInt? before=None", &Call::before},
      Field{"SymInt? after=None", &Call::after},
      Field{"bool bottom_right=False", &Call::bottom_right},
      Field{"float dropout_p=0.", &Call::dropout_p},
      Field{"float? scale=None", &Call::scale},
      Field{"bool unverified=False", &Call::unverified},
      Field{"Tensor? key_ranges=None", &Call::key_ranges},
      Field{"float? softcap=None", &Call::softcap},
      Field{"Tensor? alibi_slopes=None", &Call::alibi_slopes},
      Field{"Tensor? sinks=None", &Call::sinks},
      Field{"Tensor? block_table=None", &Call::block_table},
      Field{"bool packed_logsumexp=False", &Call::packed_logsumexp},
      Field{"bool deterministic=False", &Call::deterministic},
  };

  bool packed() const { return query_starts.defined(); }
  bool paged() const { return block_table.defined(); }
  bool has_packed_stats() const { return packed() && packed_logsumexp; }

  // How the kernels turn a product into a score.
  ScoreMod score(const HeadView& slopes) const {
    return {.scale = static_cast<float>(scale.value_or(1 / std::sqrt(std::max<int64_t>(query.size(3), 1)))),
            .softcap = static_cast<float>(softcap.value_or(0)),
            .alibi = slopes};
  }
};

// What a backward op takes ahead of its call.
struct BackwardInputs {
  at::Tensor grad_out;
  at::Tensor grad_logsumexp;
  at::Tensor out;  // These four are the forward pass's results.
  at::Tensor logsumexp;
  at::Tensor seed;
  at::Tensor offset;
  std::array<bool, 4> needed;  // The gradients of Q, K, V and the bias. Sinks always get theirs.

  static constexpr std::tuple kFields{
      Field{"Tensor grad_out", &BackwardInputs::grad_out},
      Field{"Tensor? grad_logsumexp", &BackwardInputs::grad_logsumexp},
      Field{"Tensor out", &BackwardInputs::out},
      Field{"Tensor logsumexp", &BackwardInputs::logsumexp},
      Field{"Tensor seed", &BackwardInputs::seed},
      Field{"Tensor offset", &BackwardInputs::offset},
      Field{"bool[4] needed", &BackwardInputs::needed},
  };
};

// A forward op's results: the output, the logsumexp, the seed and the offset.
using FourTensors = std::array<at::Tensor, 4>;
// Of Q, K, V, the bias and the sinks, undefined where not needed.
using Gradients = std::array<at::Tensor, 5>;

// The dtype of a tensor of DType::bits, whose last dimension counts words. No user's mask has it.
inline constexpr at::ScalarType kBitsDtype = at::kUInt32;

inline bool is_mask_dtype(at::ScalarType dtype) { return dtype == at::kBool || dtype == kBitsDtype; }

// The arguments of F.scaled_dot_product_attention. An absent mask is an undefined tensor.
struct UserCall {
  const at::Tensor& query;
  const at::Tensor& key;
  const at::Tensor& value;
  const at::Tensor& mask;
  double dropout_p;
  bool is_causal;
  std::optional<double> scale;
  bool enable_gqa;

  bool may_need_gradients() const {
    return needs_gradient(query) || needs_gradient(key) || needs_gradient(value) ||
           (mask.defined() && needs_gradient(mask));
  }

  // PyTorch's one mask is our mask or our bias, by its dtype.
  Call as_call() const {
    Call call{.query = query, .key = key, .value = value, .dropout_p = dropout_p, .scale = scale};
    if (mask.defined()) (is_mask_dtype(mask.scalar_type()) ? call.mask : call.bias) = mask;
    if (is_causal) call.after = 0;
    return call;
  }
};

}  // namespace sdpa_memeff::ops
