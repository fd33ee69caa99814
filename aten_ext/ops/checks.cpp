#include "ops/checks.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "ops/backend.h"

namespace sdpa_memeff::ops {
namespace {

constexpr int64_t kMaxBatchHeads = std::numeric_limits<int32_t>::max();

// The kernels divide by a cap in fp32.
constexpr double kSmallestSoftcap = 1e-30, kLargestSoftcap = 1e30;

constexpr const char* kQueryOffsetsName = "the query offsets (cu_seqlens_q)";
constexpr const char* kKeyOffsetsName = "the key offsets (cu_seqlens_k)";
constexpr const char* kKeyCountsName = "the key counts (seqlen_k)";

using ScoreShape = std::array<c10::SymInt, 4>;

// Where the sizes are symbolic, this is asserted when the graph runs.
bool expect_same(const c10::SymInt& a, const c10::SymInt& b) { return a.sym_eq(b).expect_true(__FILE__, __LINE__); }

void check_not_negative(const char* name, const std::optional<c10::SymInt>& number) {
  if (!number) return;
  TORCH_SYM_CHECK(number->sym_ge(0), "sdpa_memeff: expected ", name, " to be at least 0, but it is ", *number);
}

void check_device(const char* name, const at::Tensor& tensor, const at::Tensor& query) {
  TORCH_CHECK(tensor.device() == query.device(), "sdpa_memeff: expected ", name, " on query's device, ", query.device(),
              ", but it is on ", tensor.device());
}

void check_operands(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, double dropout_p) {
  for (const auto& [name, tensor] : {std::pair{"query", &query}, {"key", &key}, {"value", &value}}) {
    TORCH_CHECK(tensor->dim() >= 2, "sdpa_memeff: expected ", name, " to have at least 2 dimensions, but its shape is ",
                tensor->sym_sizes());
    TORCH_CHECK(tensor->scalar_type() == query.scalar_type(), "sdpa_memeff: expected ", name,
                " to have query's dtype, ", query.scalar_type(), ", but it has ", tensor->scalar_type());
    check_device(name, *tensor, query);
  }
  TORCH_SYM_CHECK(key.sym_size(-1).sym_eq(query.sym_size(-1)), "sdpa_memeff: expected key to have query's head dim, ",
                  query.sym_size(-1), ", but its shape is ", key.sym_sizes());
  TORCH_SYM_CHECK(value.sym_size(-2).sym_eq(key.sym_size(-2)), "sdpa_memeff: expected value to have key's length, ",
                  key.sym_size(-2), ", but its shape is ", value.sym_sizes());
  TORCH_CHECK(dropout_p >= 0 && dropout_p <= 1, "sdpa_memeff: expected dropout_p between 0 and 1, but it is ",
              dropout_p);
}

bool is_bias_dtype(const at::Tensor& bias, const at::Tensor& query) {
  return bias.scalar_type() == query.scalar_type() || bias.scalar_type() == at::kFloat;
}

bool broadcasts(c10::SymIntArrayRef shape, c10::SymIntArrayRef to) {
  bool fits = shape.size() <= to.size();
  for (size_t back = 1; fits && back <= shape.size(); ++back) {
    const c10::SymInt& size = shape[shape.size() - back];
    fits = same(size, 1) || expect_same(size, to[to.size() - back]);
  }
  return fits;
}

void check_fits_scores(const char* name, c10::SymIntArrayRef shape, c10::SymIntArrayRef scores) {
  TORCH_CHECK(broadcasts(shape, scores), "sdpa_memeff: expected ", name, " to broadcast to the scores' shape, ", scores,
              ", but its shape is ", shape);
}

// The shape of the scores that a mask or a bias stands for.
at::SymDimVector shape_in_keys(const at::Tensor& tensor, const c10::SymInt& keys) {
  at::SymDimVector shape(tensor.sym_sizes());
  if (tensor.scalar_type() != kBitsDtype) return shape;
  TORCH_CHECK(!shape.empty() && expect_same(shape.back(), (keys + 127) / 128 * bit_words(128)),
              "sdpa_memeff: expected mask to be bool, or the bits of ", keys, " keys, but its shape is ",
              tensor.sym_sizes());
  shape.back() = keys;
  return shape;
}

// Takes the scores' shape, of any rank.
void check_key_ranges(const Call& call, c10::SymIntArrayRef scores) {
  const at::Tensor& ranges = call.key_ranges;
  if (!ranges.defined()) return;
  at::SymDimVector shape(scores);
  shape.back() = 2;
  if (shape.size() > 2) shape.end()[-3] = 1;
  TORCH_CHECK(ranges.scalar_type() == at::kInt && expect_same(broadcast_size(ranges, -1), 2) &&
                  broadcasts(ranges.sym_sizes(), shape),
              "sdpa_memeff: expected key_ranges to be int32 pairs that broadcast to ", c10::SymIntArrayRef(shape),
              ", but they are ", ranges.scalar_type(), " of shape ", ranges.sym_sizes());
  check_device("key_ranges", ranges, call.query);
  check_storage_if_plain("key_ranges", ranges);
}

// For slopes and sinks. `leading` ends with the heads.
void check_per_head(const char* name, const at::Tensor& numbers, c10::SymIntArrayRef leading, const at::Tensor& query) {
  if (!numbers.defined()) return;
  TORCH_CHECK(numbers.is_floating_point() && broadcasts(numbers.sym_sizes(), leading), "sdpa_memeff: expected ", name,
              " to hold a floating-point number for each head, and broadcast to ", leading, ", but they are ",
              numbers.scalar_type(), " of shape ", numbers.sym_sizes());
  check_device(name, numbers, query);
  check_storage_if_plain(name, numbers);
}

bool divides(const c10::SymInt& key_heads, const c10::SymInt& heads) {
  return same(key_heads, heads) || (!same(key_heads, 0) && same(heads % key_heads, 0));
}

// --- Shapes, dtypes and devices of a 4-D call

void check_integers(const char* name, const at::Tensor& integers, const c10::SymInt& count, const at::Tensor& query) {
  TORCH_CHECK(integers.scalar_type() == at::kInt && integers.dim() == 1 && expect_same(integers.sym_size(0), count),
              "sdpa_memeff: expected ", name, " to be an int32 tensor of shape [", count, "], but it is ",
              integers.scalar_type(), " of shape ", integers.sym_sizes());
  check_device(name, integers, query);
  check_storage_if_plain(name, integers);
}

// Returns how many keys a row of the table has room for.
c10::SymInt check_pages(const Call& call, const c10::SymInt& sequences) {
  const at::Tensor& table = call.block_table;
  TORCH_CHECK(call.key_counts.defined() && !call.key_starts.defined(),
              "sdpa_memeff: a block_table needs the key counts (seqlen_k), and no key offsets");
  TORCH_CHECK(!call.mask.defined() && !call.bias.defined() && !call.key_ranges.defined(),
              "sdpa_memeff: a block_table cannot go with a mask, a bias or key_ranges");
  TORCH_CHECK(table.scalar_type() == at::kInt && table.dim() == 2 && expect_same(table.sym_size(0), sequences),
              "sdpa_memeff: expected block_table to be an int32 tensor of shape [", sequences, ", pages], but it is ",
              table.scalar_type(), " of shape ", table.sym_sizes());
  check_device("block_table", table, call.query);
  check_storage_if_plain("block_table", table);
  check_integers(kKeyCountsName, call.key_counts, sequences, call.query);
  const c10::SymInt pages = call.key.sym_size(0), room = table.sym_size(1) * call.key.sym_size(2);
  TORCH_CHECK(expect_same(call.value.sym_size(0), pages), "sdpa_memeff: expected value to have key's ", pages,
              " pages, but it has ", call.value.sym_size(0));
  TORCH_CHECK(surely_same(sequences, 0) || !(surely_same(pages, 0) || surely_same(room, 0)),
              "sdpa_memeff: expected room for a key, but the cache has shape ", call.key.sym_sizes(),
              " and block_table ", table.sym_sizes());
  return room;
}

// Returns the scores' shape, with the bounds as the caller gave them.
ScoreShape check_form(const Call& call) {
  const at::Tensor &query = call.query, &key = call.key, &value = call.value;
  TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && value.dim() == 4,
              "sdpa_memeff: expected query, key and value to have 4 dimensions, but their shapes are ",
              query.sym_sizes(), ", ", key.sym_sizes(), " and ", value.sym_sizes());
  check_operands(query, key, value, call.dropout_p);
  TORCH_CHECK(is_supported_dtype(query.scalar_type()),
              "sdpa_memeff: expected query to be float32, float16 or bfloat16, but it is ", query.scalar_type());
  const c10::SymInt batch = query.sym_size(0), heads = query.sym_size(1);
  TORCH_CHECK(call.paged() || (expect_same(key.sym_size(0), batch) && expect_same(value.sym_size(0), batch)),
              "sdpa_memeff: expected key and value to have query's batch size, ", batch, ", but they have ",
              key.sym_size(0), " and ", value.sym_size(0));
  TORCH_CHECK(expect_same(key.sym_size(1), value.sym_size(1)) && divides(key.sym_size(1), heads),
              "sdpa_memeff: expected key and value to have one number of heads that divides query's, ", heads,
              ", but they have ", key.sym_size(1), " and ", value.sym_size(1));
  check_not_negative("before", call.before);
  check_not_negative("after", call.after);
  TORCH_CHECK(!call.softcap || (kSmallestSoftcap <= *call.softcap && *call.softcap <= kLargestSoftcap),
              "sdpa_memeff: expected softcap to be finite and positive, from ", kSmallestSoftcap, " to ",
              kLargestSoftcap, ", but it is ", *call.softcap);
  TORCH_CHECK(
      call.paged() || (call.key_starts.defined() == call.packed() && (call.packed() || !call.key_counts.defined())),
      "sdpa_memeff: packed sequences need both the query offsets (cu_seqlens_q) and the key offsets "
      "(cu_seqlens_k)");
  if (!call.packed())
    return {batch, heads, query.sym_size(2), call.paged() ? check_pages(call, batch) : key.sym_size(2)};

  TORCH_CHECK(!call.key_ranges.defined(), "sdpa_memeff: key_ranges cannot go with packed sequences");
  TORCH_CHECK(expect_same(batch, 1), "sdpa_memeff: expected packed sequences in a batch of 1, but the batch is ",
              batch);
  const c10::SymInt offsets = surely_same(call.query_starts.sym_numel(), 0) ? 1 : call.query_starts.sym_numel();
  check_integers(kQueryOffsetsName, call.query_starts, offsets, query);
  check_not_negative("the longest query length (max_seqlen_q)", call.max_queries);
  const c10::SymInt sequences = offsets - 1, queries = call.max_queries.value_or(query.sym_size(2));
  if (call.paged()) return {sequences, heads, queries, check_pages(call, sequences)};

  check_integers(kKeyOffsetsName, call.key_starts, offsets, query);
  if (call.key_counts.defined()) check_integers(kKeyCountsName, call.key_counts, sequences, query);
  return {sequences, heads, queries, call.max_keys.value_or(key.sym_size(2))};
}

// The arguments that are linear in the length, or smaller.
void check_ranges_and_heads(const Call& call, const ScoreShape& scores) {
  const c10::SymIntArrayRef leading(scores.data(), 2);
  check_key_ranges(call, scores);
  check_per_head("alibi_slopes", call.alibi_slopes, leading, call.query);
  check_per_head("sinks", call.sinks, leading.slice(call.packed() ? 1 : 0), call.query);
}

// A symbolic size is left for the kernels' turn, because a guard would refuse a torch.export.Dim that has no maximum.
void check_limits(const Call& call, const ScoreShape& scores) {
  const auto known = [](const c10::SymInt& size) { return size.maybe_as_int().value_or(0); };
  const int64_t batch = known(scores[0]), heads = known(scores[1]);
  const int64_t longest =
      std::max({known(scores[2]), known(scores[3]), known(call.query.sym_size(2)), known(call.key.sym_size(2))});
  TORCH_CHECK(longest <= kMaxLength, "sdpa_memeff: sequence lengths are limited to ", kMaxLength, ", but one is ",
              longest);
  const int64_t widest = std::max(known(call.query.sym_size(3)), known(call.value.sym_size(3)));
  TORCH_CHECK(widest <= kMaxLength, "sdpa_memeff: head dims are limited to ", kMaxLength, ", but one is ", widest);
  TORCH_CHECK(heads == 0 || batch <= kMaxBatchHeads / heads, "sdpa_memeff: batch times heads is limited to ",
              kMaxBatchHeads, ", but it is ", batch, " x ", heads);
  TORCH_CHECK(known(call.key.sym_size(0)) <= kMaxBatchHeads || !call.paged(), "sdpa_memeff: a cache is limited to ",
              kMaxBatchHeads, " pages");
}

void check_mask(const Call& call, c10::SymIntArrayRef scores) {
  const at::Tensor& mask = call.mask;
  if (!mask.defined()) return;
  TORCH_CHECK(is_mask_dtype(mask.scalar_type()), "sdpa_memeff: expected mask to be bool, but it is ",
              mask.scalar_type());
  check_device("mask", mask, call.query);
  TORCH_CHECK(!call.packed() || mask.scalar_type() == at::kBool, "sdpa_memeff: packed sequences take no mask of bits");
  check_fits_scores("mask", shape_in_keys(mask, scores.back()), scores);
}

void check_bias(const Call& call, c10::SymIntArrayRef scores) {
  if (!call.bias.defined()) return;
  TORCH_CHECK(is_bias_dtype(call.bias, call.query), "sdpa_memeff: expected bias to be float32 or of query's dtype, ",
              call.query.scalar_type(), ", but it is ", call.bias.scalar_type());
  check_device("bias", call.bias, call.query);
  check_fits_scores("bias", call.bias.sym_sizes(), scores);
}

// --- What the offsets of packed sequences hold, as far as the host can tell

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

// Entries past a sequence's last page may hold anything.
void check_table_on_cpu(const Call& call, int64_t room) {
  const auto table = call.block_table.accessor<const int32_t, 2>();
  const auto counts = call.key_counts.accessor<const int32_t, 1>();
  const int64_t pages = call.key.size(0), page_size = call.key.size(2);
  for (int64_t sequence = 0; sequence < counts.size(0); ++sequence) {
    const int64_t count = counts[sequence];
    TORCH_CHECK(0 <= count && count <= room, "sdpa_memeff: expected ", kKeyCountsName, " between 0 and the ", room,
                " keys that a sequence has room for, but sequence ", sequence, " has ", count);
    for (int64_t entry = 0; entry * page_size < count; ++entry) {
      const int64_t page = table[sequence][entry];
      TORCH_CHECK(0 <= page && page < pages, "sdpa_memeff: expected block_table to name one of the cache's ", pages,
                  " pages, but entry [", sequence, ", ", entry, "] is ", page);
    }
  }
}

// The least that the bound on the keys must be. PyTorch's forward pass ignores that bound, so callers pass anything.
int64_t check_bounds(const Call& call, const Sizes& sizes) {
  if (call.query.is_cpu()) {
    const int64_t queries = checked_longest(kQueryOffsetsName, read_spans(call.query_starts, {}), call.query.size(2));
    TORCH_CHECK(queries <= sizes.queries, "sdpa_memeff: expected the longest query length (max_seqlen_q) to be at ",
                "least ", queries, ", but it is ", sizes.queries);
    if (call.paged()) return 0;
    return checked_longest(call.key_counts.defined() ? "the key offsets plus counts (seqlen_k)" : kKeyOffsetsName,
                           read_spans(call.key_starts, call.key_counts), call.key.size(2));
  }
  if (!call.unverified || sizes.batch == 0) return 0;
  TORCH_CHECK(sizes.queries > 0 || call.query.size(2) == 0,
              "sdpa_memeff: expected the longest query length (max_seqlen_q) to be at least 1, but it is 0");
  if (call.paged()) return 0;
  // The kernels cope with any positive bound, but plan their work by it. That of a mask or a bias is part of its shape.
  const int64_t mean = ceil_div(call.key.size(2), sizes.batch);
  return call.mask.defined() || call.bias.defined() ? std::min<int64_t>(mean, 1) : mean;
}

}  // namespace

void check_storage(const char* name, const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.numel() == 0) return;
  const at::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  int64_t last = tensor.storage_offset();
  for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  const size_t needed = (last + 1) * tensor.itemsize(), held = storage && storage.data() ? storage.nbytes() : 0;
  TORCH_CHECK(held >= needed, "sdpa_memeff: expected ", name, " to have ", needed, " bytes of storage, but it has ",
              held, ". Has it been freed or resized?");
}

void check_storage_if_plain(const char* name, const at::Tensor& tensor) {
  if (tensor.defined() && is_plain(tensor) && !tensor._is_zerotensor()) check_storage(name, tensor);
}

at::SymDimVector check_user_call(const UserCall& call) {
  for (const auto& [name, tensor] :
       {std::pair{"query", &call.query}, {"key", &call.key}, {"value", &call.value}, {"attn_mask", &call.mask}}) {
    check_storage_if_plain(name, *tensor);
  }
  check_operands(call.query, call.key, call.value, call.dropout_p);
  const int64_t dims = std::max({call.query.dim(), call.key.dim(), call.value.dim()});
  at::SymDimVector shape;
  for (int64_t dim = -dims; dim < -2; ++dim) shape.push_back(broadcast_size(call.query, dim));

  for (const auto& [name, tensor] : {std::pair{"key", &call.key}, {"value", &call.value}}) {
    if (call.enable_gqa) {
      TORCH_CHECK(call.query.dim() >= 3 && tensor->dim() >= 3 && divides(tensor->sym_size(-3), shape.back()),
                  "sdpa_memeff: for grouped heads, expected ", name, "'s number of heads to divide query's, but their ",
                  "shapes are ", tensor->sym_sizes(), " and ", call.query.sym_sizes());
    }
    for (int64_t dim = -dims; dim < (call.enable_gqa ? -3 : -2); ++dim) {
      const c10::SymInt size = broadcast_size(*tensor, dim);
      c10::SymInt& common = shape[dims + dim];
      if (same(common, 1)) common = size;
      TORCH_CHECK(same(size, 1) || expect_same(size, common), "sdpa_memeff: expected ", name,
                  "'s leading dimensions to broadcast with ", c10::SymIntArrayRef(shape), ", but its shape is ",
                  tensor->sym_sizes(), dim == -3 ? ". For grouped heads, pass enable_gqa=True" : "");
    }
  }

  if (call.mask.defined()) {
    TORCH_CHECK(call.mask.scalar_type() == at::kBool || is_bias_dtype(call.mask, call.query),
                "sdpa_memeff: expected attn_mask to be bool, float32 or of query's dtype, ", call.query.scalar_type(),
                ", but it is ", call.mask.scalar_type());
    if (call.mask.dim() > 0 || !call.mask.is_cpu()) check_device("attn_mask", call.mask, call.query);
    at::SymDimVector scores = shape;
    scores.append({call.query.sym_size(-2), call.key.sym_size(-2)});
    check_fits_scores("attn_mask", call.mask.sym_sizes(), scores);
  }
  return shape;
}

at::SymDimVector check_unfolded_call(const Call& call, bool enable_gqa) {
  // Released programs may catch the three ValueErrors here, which are RuntimeErrors in F.scaled_dot_product_attention.
  c10::SymInt heads = broadcast_size(call.query, -3);
  for (const at::Tensor* tensor : {&call.key, &call.value}) {
    const c10::SymInt own = broadcast_size(*tensor, -3);
    if (same(heads, 1)) heads = own;
    TORCH_CHECK_VALUE(enable_gqa || same(own, 1) || expect_same(own, heads), "sdpa_memeff: an input with ", own,
                      " heads beside one with ", heads, " needs enable_gqa=True");
  }
  if (call.paged()) {  // A cache has no leading axes to broadcast.
    Call batched = call;
    if (call.query.dim() == 3) batched.query = call.query.unsqueeze(0);
    check_call_without_data(batched);
    return at::SymDimVector(call.query.sym_sizes().slice(0, call.query.dim() - 2));
  }
  const at::SymDimVector leading = check_user_call(
      {call.query, call.key, call.value, kUndefined, call.dropout_p, /*is_causal=*/false, call.scale, enable_gqa});
  at::SymDimVector scores = leading;
  scores.append({call.query.sym_size(-2), call.key.sym_size(-2)});
  for (const auto& [name, tensor] : {std::pair{"mask", &call.mask}, {"bias", &call.bias}}) {
    if (!tensor->defined()) continue;
    check_storage_if_plain(name, *tensor);
    check_device(name, *tensor, call.query);
    TORCH_CHECK_VALUE(tensor->dim() <= std::ssize(scores), "sdpa_memeff: ", name, " has ", tensor->dim(),
                      " dimensions, but the scores have only ", scores.size());
    for (int64_t dim = -tensor->dim(); dim < -4; ++dim) {
      const c10::SymInt size = tensor->sym_size(dim), batch = scores.end()[dim];
      TORCH_CHECK_VALUE(same(size, 1) || expect_same(size, batch), "sdpa_memeff: ", name, " of shape ",
                        tensor->sym_sizes(), " does not broadcast to a batch of ", batch);
    }
    // The op would count its rows and columns from the start of each sequence.
    TORCH_CHECK(!call.packed(), "sdpa_memeff: a ", name, " cannot go with packed sequences");
    check_fits_scores(name, shape_in_keys(*tensor, scores.back()), scores);
  }
  check_key_ranges(call, scores);
  at::SymDimVector per_head = leading.empty() ? at::SymDimVector{c10::SymInt(1)} : leading;
  if (call.packed()) per_head.erase(per_head.begin(), per_head.end() - 1);
  check_per_head("sinks", call.sinks, per_head, call.query);
  if (call.packed()) per_head.insert(per_head.begin(), call.query_starts.sym_numel() - 1);
  check_per_head("alibi_slopes", call.alibi_slopes, per_head, call.query);
  return leading;
}

Sizes check_call(const Call& call) {
  ScoreShape scores = check_form(call);
  for (const auto& [name, tensor] : {std::pair{"query", &call.query},
                                     {"key", &call.key},
                                     {"value", &call.value},
                                     {"mask", &call.mask},
                                     {"bias", &call.bias}}) {
    check_storage(name, *tensor);
  }
  Sizes sizes{scores[0].expect_int(), scores[1].expect_int(), scores[2].expect_int(), scores[3].expect_int()};
  if (call.packed()) scores[3] = sizes.keys = std::max(sizes.keys, check_bounds(call, sizes));
  check_limits(call, scores);
  check_ranges_and_heads(call, scores);
  check_mask(call, scores);
  check_bias(call, scores);
  if (call.paged() && call.query.is_cpu()) check_table_on_cpu(call, sizes.keys);
  return sizes;
}

void check_call_without_data(const Call& call) {
  ScoreShape scores = check_form(call);
  check_limits(call, scores);
  check_ranges_and_heads(call, scores);
  // Only the offsets' contents could say how many keys there are.
  const auto scores_for = [&](const at::Tensor& tensor) {
    if (call.packed() && call.unverified && tensor.defined()) scores[3] = broadcast_size(tensor, -1);
    return scores;
  };
  check_mask(call, scores_for(call.mask));
  check_bias(call, scores_for(call.bias));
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
