#include "ops/packing.h"

#include <algorithm>
#include <vector>

namespace sdpa_memeff::ops {
namespace {

constexpr const char* kQueryOffsetsName = "the query offsets (cu_seqlens_q)";
constexpr const char* kKeyOffsetsName = "the key offsets (cu_seqlens_k)";
constexpr const char* kKeyCountsName = "the key counts (seqlen_k)";

void check_integers(const char* name, const at::Tensor& integers, int64_t count, const at::Tensor& query) {
  TORCH_CHECK(integers.scalar_type() == at::kInt && integers.dim() == 1 && integers.size(0) == count,
              "sdpa_memeff: expected ", name, " to be an int32 tensor of shape [", count, "], but it is ",
              integers.scalar_type(), " of shape ", integers.sizes());
  check_device(name, integers, query);
  check_storage(name, integers);
}

struct Span {
  int64_t begin;
  int64_t end;
};

// The rows of each sequence, from offsets on the CPU. `counts` may be undefined.
std::vector<Span> read_spans(const at::Tensor& starts, const at::Tensor& counts) {
  const auto read = [](const at::Tensor& t, int64_t i) -> int64_t {
    return t.const_data_ptr<int32_t>()[i * t.stride(0)];
  };
  std::vector<Span> spans;
  for (int64_t sequence = 0; sequence + 1 < starts.size(0); ++sequence) {
    const int64_t begin = read(starts, sequence);
    spans.push_back({begin, counts.defined() ? begin + read(counts, sequence) : read(starts, sequence + 1)});
  }
  return spans;
}

int64_t checked_longest(const char* name, const std::vector<Span>& spans, int64_t rows) {
  int64_t longest = 0;
  for (size_t sequence = 0; sequence < spans.size(); ++sequence) {
    const auto [begin, end] = spans[sequence];
    TORCH_CHECK(0 <= begin && begin <= end && end <= rows, "sdpa_memeff: expected ", name, " to rise within the ", rows,
                " rows, but sequence ", sequence, " runs from ", begin, " to ", end);
    longest = std::max(longest, end - begin);
  }
  return longest;
}

// The least that the bound on the keys must be. PyTorch's forward pass ignores that bound, so callers pass anything.
int64_t check_bounds(const Call& call, const Sizes& sizes) {
  if (call.query.is_cpu()) {
    const int64_t queries = checked_longest(kQueryOffsetsName, read_spans(call.query_starts, {}), call.query.size(2));
    TORCH_CHECK(queries <= sizes.queries, "sdpa_memeff: expected the longest query length (max_seqlen_q) to be at ",
                "least ", queries, ", but it is ", sizes.queries);
    return checked_longest(call.key_counts.defined() ? "the key offsets plus counts (seqlen_k)" : kKeyOffsetsName,
                           read_spans(call.key_starts, call.key_counts), call.key.size(2));
  }
  if (!call.unverified || sizes.batch == 0) return 0;
  TORCH_CHECK(sizes.queries > 0 || call.query.size(2) == 0,
              "sdpa_memeff: expected the longest query length (max_seqlen_q) to be at least 1, but it is 0");
  // The kernels cope with any positive bound, but plan their work by it. That of a mask or a bias is part of its shape.
  const int64_t mean = ceil_div(call.key.size(2), sizes.batch);
  return call.mask.defined() || call.bias.defined() ? std::min<int64_t>(mean, 1) : mean;
}

}  // namespace

Sizes check_packing(const Call& call) {
  TORCH_CHECK(call.query.size(0) == 1, "sdpa_memeff: expected packed sequences in a batch of 1, but the batch is ",
              call.query.size(0));
  const int64_t sequences = std::max<int64_t>(call.query_starts.numel() - 1, 0);
  check_integers(kQueryOffsetsName, call.query_starts, sequences + 1, call.query);
  check_integers(kKeyOffsetsName, call.key_starts, sequences + 1, call.query);
  if (call.key_counts.defined()) check_integers(kKeyCountsName, call.key_counts, sequences, call.query);
  Sizes sizes{.batch = sequences,
              .heads = call.query.size(1),
              .queries = call.max_queries.value_or(call.query.size(2)),
              .keys = call.max_keys.value_or(call.key.size(2))};
  TORCH_CHECK(sizes.queries >= 0, "sdpa_memeff: expected the longest query length (max_seqlen_q) to be at least 0, ",
              "but it is ", sizes.queries);
  sizes.keys = std::max(sizes.keys, check_bounds(call, sizes));
  return sizes;
}

void check_keys_are_disjoint(const Call& call) {
  if (!call.key_counts.defined() || !call.query.is_cpu()) return;
  std::vector<Span> spans = read_spans(call.key_starts, call.key_counts);
  std::erase_if(spans, [](const Span& span) { return span.begin == span.end; });
  std::ranges::sort(spans, {}, &Span::begin);
  const auto shared = std::ranges::adjacent_find(spans, [](const Span& a, const Span& b) { return b.begin < a.end; });
  TORCH_CHECK(shared == spans.end(), "sdpa_memeff: gradients need sequences that share no key, but ", kKeyCountsName,
              " give row ", shared[1].begin, " to two of them");
}

}  // namespace sdpa_memeff::ops
