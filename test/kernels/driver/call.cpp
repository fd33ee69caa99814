#include "driver/call.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace sdpa_memeff::check {
namespace {

// Keeps the random numbers of a case's tensors apart.
enum Stream { kQuery, kKey, kValue, kGradOut, kGradLogsumexp, kBias, kPattern, kStreams };

uint64_t seed_of(const Case& c, Stream stream) { return uint64_t{c.seed} * kStreams + stream; }

Device choose_device(const Case& c, [[maybe_unused]] unsigned run) {
#ifdef SDPA_EMULATED
  emulator::configure(c.compute_capability, c.multiprocessors ? c.multiprocessors : 3, c.schedule + run);
#endif
  const auto attribute = [](cudaDeviceAttr which) {
    int value;
    cuda::check(cudaDeviceGetAttribute(&value, which, 0), "asking about the GPU");
    return value;
  };
  return {10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor),
          c.multiprocessors ? c.multiprocessors : attribute(cudaDevAttrMultiProcessorCount),
          smaller(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin), c.shared_memory())};
}

Tensor score_tensor(const Case& c, DType dtype, const ScoreLayout& from, bool is_result = false) {
  Index sizes = {c.batch, c.heads, c.queries, c.keys};
  for (int axis = 0; axis < 4; ++axis) {
    if (from.shape.find("bhqk"[axis]) == std::string::npos) sizes[axis] = 1;
  }
  Layout layout{.offset = from.offset, .owns_padding = is_result};
  if (from.order == "aligned") layout.row_multiple = 16 / size_of(dtype);
  if (from.order == "transposed") layout.order = {0, 1, 3, 2};
  if (from.order == "heads") layout.order = {0, 2, 3, 1};
  return Tensor(dtype, sizes, layout, c.exact);
}

std::vector<int32_t> starts_of(const Case& c, const std::vector<int>& lengths) {
  std::vector<int32_t> starts{c.leading_rows};
  for (int length : lengths) starts.push_back(starts.back() + length);
  return starts;
}

}  // namespace

std::vector<Sample> samples_of(const Case& c) {
  const std::vector<int32_t> query_starts = starts_of(c, c.packed_queries), key_starts = starts_of(c, c.packed_keys);
  const std::vector<int>& key_counts = c.key_counts.empty() ? c.packed_keys : c.key_counts;
  std::vector<Sample> samples;
  for (int b = 0; b < c.batch; ++b) {
    samples.push_back(c.packed() ? Sample{0, query_starts[b], key_starts[b], c.packed_queries[b], key_counts[b]}
                                 : Sample{b, 0, 0, c.queries, key_counts.empty() ? c.keys : key_counts[b]});
    const bool scores_end = !c.mask.empty() || !c.bias.empty();
    samples[b].overlong =
        samples[b].queries > c.queries || (samples[b].keys > c.keys && (scores_end || c.page)) || b == c.bad_page;
  }
  return samples;
}

bool band_allows(const Case& c, const Sample& sample, int query, int key) {
  const int64_t diagonal = query + (c.band.bottom_right ? sample.keys - sample.queries : 0);
  return key >= diagonal - c.band.before && key <= diagonal + c.band.after;
}

Range range_of(const Case& c, int batch, int query) {
  if (c.shares_ranges) batch = 0;
  const auto draw = [&](int of, int bound) {
    return static_cast<int>(random_bits(seed_of(c, kPattern), {batch, 0, of, bound}) % bound);
  };
  if (c.ranges == "prefix") return {INT32_MIN, larger(query + 1, c.span + 37 * batch)};
  if (c.ranges == "random") {
    const int first = draw(query, c.keys + 20) - 10;
    return {first, query % 17 ? first + draw(query, c.span + 5) - 4 : INT32_MAX};
  }
  Range document{0, 0};  // One in five is padding.
  while (document.end <= query) document = {document.end, document.end + 1 + draw(document.end, 2 * c.span)};
  if (draw(document.begin, 5) == 0) return {0, 0};
  return {document.begin, c.ranges == "documents" ? document.end : query + 1};
}

bool pattern_allows(const Case& c, const std::string& pattern, const ScoreLayout& layout, Index index) {
  for (int axis = 0; axis < 4; ++axis) {
    if (layout.shape.find("bhqk"[axis]) == std::string::npos) index[axis] = 0;
  }
  const auto [b, h, query, key] = index;
  const auto draw = [&](Index of) { return random_bits(seed_of(c, kPattern), of); };
  const auto length = [&] { return c.keys - static_cast<int>(draw({b, h, 0, 0}) % ceil_div(3 * c.keys, 4)); };
  const std::string_view name = pattern;
  if (name == "causal") return key <= query + c.keys - c.queries;
  if (name == "window") return std::abs(key - query) * 2 <= c.span;
  if (name == "random") return draw(index) % 2;
  if (name == "padding") return key < length();
  if (name == "left_padding") return key >= c.keys - length() && key <= query + c.keys - c.queries;
  if (name == "prefix") return key < c.span + 37 * b;
  if (name == "documents") return (query + b + h) / c.span == (key + b + h) / c.span;
  if (name == "rows") return draw({b, h, query, 0}) % 4 && draw(index) % 8;
  if (name == "tiles") {
    const int kind = draw({b, h, query / c.span, key / c.span}) % 3;
    return kind == 2 ? draw(index) / 3 % 2 : kind;
  }
  return name != "nothing";
}

double skew_of(const Case& c, int channel) {
  return c.skew ? std::ldexp(1, channel * 7 % (2 * c.skew + 1) - c.skew) : 1;
}

Dropout dropout_of(const Case& c) {
  Dropout dropout = Dropout::with_probability(c.dropout);
  dropout.seed = 0x1234'5678'9abc + c.seed;
  dropout.offset = 3 * kOffsetStep | kOffsetMark;
  return dropout;
}

Call::Call(const Case& c) : case_(c), samples_(samples_of(c)) {
  context_.device = choose_device(c, 0);
  context_.stream = nullptr;
  params_.problem = {c.dtype, c.batch,    c.heads,     c.key_heads,         c.queries,
                     c.keys,  c.head_dim, c.value_dim, {c.scale, c.softcap}};
  params_.problem.batch_invariant = c.batch_invariant;
  params_.problem.band = c.band;
  params_.problem.dropout = c.captured ? capture(dropout_of(c)) : dropout_of(c);
  if (c.packed()) make_packing();
  make_rows();
  if (c.page) make_pages();
  if (c.latent) params_.problem.value = params_.problem.key;
  make_scores();
  make_head_scores();
}

const int32_t* Call::upload(const std::vector<int32_t>& values) {
  Buffer& buffer = tables_.emplace_back(4 * values.size(), case_.exact);
  buffer.write(values.data(), buffer.size());
  return reinterpret_cast<const int32_t*>(buffer.data());
}

Dropout Call::capture(const Dropout& dropout) {
  const uint64_t generator[] = {dropout.seed, (dropout.offset & ~kOffsetMark) - kOffsetStep};
  Buffer& buffer = tables_.emplace_back(2 * sizeof generator, case_.exact);
  buffer.write(generator, sizeof generator);
  int64_t* state = reinterpret_cast<int64_t*>(buffer.data());
  cuda::save_generator_state(state, state + 1, kOffsetStep, state + 2, state + 3, context_.stream);
  return {.threshold = dropout.threshold,
          .keep_scale = dropout.keep_scale,
          .device_seed = state + 2,
          .device_offset = state + 3};
}

void Call::make_packing() {
  const std::vector<int32_t> query_starts = starts_of(case_, case_.packed_queries),
                             key_starts = starts_of(case_, case_.packed_keys);
  params_.problem.varlen = {upload(query_starts),
                            upload(key_starts),
                            case_.key_counts.empty() ? nullptr : upload(case_.key_counts),
                            query_starts.back() + case_.spare_rows,
                            key_starts.back() + case_.spare_rows,
                            case_.unverified};
}

// Deals the keys that some query sees among shuffled pages. Every other slot is NaN, and so is any number a page.
void Call::make_pages() {
  const Case& c = case_;
  const int width = c.keys / c.page, count = c.batch * width;
  std::vector<int32_t> pages(count), table(count), lengths;
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::sort(pages, {}, [&](int page) { return random_bits(seed_of(c, kPattern), {page}); });
  std::vector<Index> sources(int64_t{count} * c.page, {-1});
  for (int b = 0; b < c.batch; ++b) {
    const Sample& sample = samples_[b];
    lengths.push_back(sample.keys);
    for (int entry = b * width; entry < (b + 1) * width; ++entry) table[entry] = entry % 2 ? INT32_MAX : -entry;
    for (int key = 0; key < smaller(sample.keys, c.keys); ++key) {
      bool is_seen = false;
      for (int query = 0; query < sample.queries && !is_seen; ++query) is_seen = band_allows(c, sample, query, key);
      if (!is_seen) continue;
      const int entry = b * width + key / c.page;
      table[entry] = b == c.bad_page && key == sample.keys - 1 ? count : pages[entry];
      sources[int64_t{pages[entry]} * c.page + key % c.page] = {sample.batch, 0, sample.key_start + key};
    }
  }

  Problem& problem = params_.problem;
  for (const auto& [name, view] : {std::pair{"k", &problem.key}, {"v", &problem.value}}) {
    const Array rows = inputs.at(name).read();
    const Index sizes = {count, rows.sizes[1], c.page, rows.sizes[3]};
    const Layout layout{.order = c.layout == "bshd" ? Index{0, 2, 1, 3} : Index{0, 1, 2, 3},
                        .gaps = c.layout == "padded"};
    Tensor& cache = inputs.try_emplace(std::string("paged ") + name, c.dtype, sizes, layout, c.exact).first->second;
    cache.fill([&](Index i) {
      const Index from = sources[int64_t{i[0]} * c.page + i[2]];
      return from[0] < 0 ? NAN : rows[{from[0], i[1], from[2], i[3]}];
    });
    *view = cache.rows();
  }
  problem.pages = {upload(table), width, width, count, c.page};
  problem.varlen.key_starts = nullptr;
  problem.varlen.key_counts = upload(lengths);
}

void Call::make_head_scores() {
  const Case& c = case_;
  const auto make = [&](const char* name, int batch, const std::function<float(Index)>& value) {
    Tensor& tensor = inputs.try_emplace(name, DType::f32, Index{batch, c.heads, 1, 1}, Layout{}, c.exact).first->second;
    tensor.fill(value);
    return tensor.heads();
  };
  if (!c.alibi.empty()) {
    params_.problem.score.alibi =
        make("slopes", c.alibi == "bh" ? c.batch : 1, [](Index i) { return 0.3f / (1 + i[0] + 5 * i[1]); });
  }
  if (c.sinks) {  // The third head has none.
    params_.problem.sinks = make(
        "sinks", 1, [&](Index i) { return i[1] == 2 ? -INFINITY : *c.sinks + random_normal(seed_of(c, kBias), i); });
  }
}

// 1 for the rows of K and V that hold numbers.
Array Call::find_written_keys(Index sizes) const {
  const Case& c = case_;
  const auto is_seen = [&](int b, int h, int key) {
    for (int query = 0; query < samples_[b].queries; ++query) {
      const Index i = {b, h, query, key};
      const bool masked = !c.mask.empty() && !pattern_allows(c, c.mask, c.mask_layout, i);
      const bool hidden =
          !c.bias_hides.empty() && c.bias_fill == -INFINITY && !pattern_allows(c, c.bias_hides, c.bias_layout, i);
      if (band_allows(c, samples_[b], query, key) && !masked && !hidden) return true;
    }
    return false;
  };
  Array written(sizes);
  for (int b = 0; b < c.batch; ++b) {
    const Sample& sample = samples_[b];
    for (int h = 0; h < c.heads; ++h) {
      int end = sample.keys;
      if (c.unwritten_after >= 0) {
        while (end > 0 && !is_seen(b, h, end - 1)) --end;
        end = smaller(end + c.unwritten_after, sample.keys);
      }
      const int key_head = h / (c.heads / c.key_heads);
      for (int key = 0; key < end; ++key) written[{sample.batch, key_head, sample.key_start + key, 0}] = 1;
    }
  }
  return written;
}

void Call::make_rows() {
  const Case& c = case_;
  Problem& problem = params_.problem;
  const int batch = c.packed() ? 1 : c.batch;
  const int queries = c.packed() ? problem.varlen.query_rows : c.queries;
  const int keys = c.packed() ? problem.varlen.key_rows : c.keys;
  const int key_batch = c.shared_keys.starts_with('b') ? 1 : batch,
            key_heads = c.shared_keys.ends_with('h') ? 1 : c.key_heads;
  const Layout layout{.order = c.layout == "bshd" ? Index{0, 2, 1, 3} : Index{0, 1, 2, 3},
                      .gaps = c.layout == "padded"};

  const Array written_keys = find_written_keys({key_batch, key_heads, keys, 1});
  Array written_queries({1, 1, queries, 1});
  for (const Sample& sample : samples_) {
    std::fill_n(written_queries.values.begin() + sample.query_start, sample.queries, 1);
  }
  const auto input = [&](const char* name, Index sizes, Stream stream,
                         const std::function<double(double, int)>& shape) {
    Tensor& tensor = inputs.try_emplace(name, c.dtype, sizes, layout, c.exact).first->second;
    const Array& written = stream == kKey || stream == kValue ? written_keys : written_queries;
    if (c.timed) {
      tensor.fill_quickly(seed_of(c, stream));
    } else {
      tensor.fill([&](Index i) {
        const Index drawn = {i[0], i[1], i[2] - c.leading_rows + (stream == kQuery ? c.first_query : 0), i[3]};
        return written[i] ? shape(random_normal(seed_of(c, stream), drawn), i[3]) : NAN;
      });
    }
    return tensor.rows();
  };
  const auto result = [&](const char* name, Index sizes) {
    return results.try_emplace(name, c.dtype, sizes, layout, c.exact).first->second.rows();
  };

  // Channel 0 of Q and K carries the shift of the scores.
  const double spread = std::sqrt(c.magnitude), root = c.shift ? std::sqrt(std::abs(c.shift / c.scale)) : 0;
  problem.query = input("q", {batch, c.heads, queries, c.head_dim}, kQuery, [&](double x, int channel) {
    return (root && channel == 0 ? root : x * spread) * skew_of(c, channel);
  });
  problem.key = input("k", {key_batch, key_heads, keys, c.head_dim}, kKey, [&](double x, int channel) {
    return (root && channel == 0 ? c.shift / c.scale / root : x * spread) / skew_of(c, channel);
  });
  problem.value =
      input("v", {key_batch, key_heads, keys, c.value_dim}, kValue, [&](double x, int) { return x * c.value_scale; });
  if (c.latent) inputs.at("v").fill([rows = inputs.at("k").read()](Index i) { return rows[i]; });  // For the reference.
  params_.out = result("out", {batch, c.heads, queries, c.value_dim});

  const bool packs = c.packs_logsumexp;
  const Index stats = {packs ? 1 : c.batch, c.heads, 1, round_up(packs ? queries : c.queries, c.logsumexp_multiple)};
  if (c.saves_logsumexp) {
    params_.logsumexp = results.try_emplace("lse", DType::f32, stats, Layout{}, c.exact).first->second.stats(packs);
  }
  if (c.gradients.empty()) return;
  params_.grad_out =
      input("do", {batch, c.heads, queries, c.value_dim}, kGradOut, [&](double x, int) { return x * c.grad_scale; });
  if (c.wants('q')) params_.grad_query = result("dq", {batch, c.heads, queries, c.head_dim});
  if (c.wants('k')) params_.grad_key = result("dk", {batch, c.key_heads, keys, c.head_dim});
  if (c.wants('v')) params_.grad_value = result("dv", {batch, c.key_heads, keys, c.value_dim});
  if (c.wants('s')) {
    params_.grad_sinks = results.try_emplace("dsinks", DType::f32, stats, Layout{}, c.exact).first->second.stats(packs);
  }
  if (c.wants('l')) {
    Tensor& tensor = inputs.try_emplace("dlse", DType::f32, stats, Layout{}, c.exact).first->second;
    tensor.fill([&](Index i) {
      return packs || i[3] < samples_[i[0]].queries ? random_normal(seed_of(c, kGradLogsumexp), i) * c.grad_scale : NAN;
    });
    params_.grad_logsumexp = tensor.stats(packs);
  }
}

size_t Call::packed_mask_bytes() const {
  const Index sizes = inputs.at("mask").sizes();
  return sizeof(uint32_t) * sizes[0] * sizes[1] * sizes[2] * bit_words(case_.keys);
}

ScoreView Call::pack_mask(Buffer& to) const {
  const Tensor& mask = inputs.at("mask");
  const int batch = mask.sizes()[0], heads = mask.sizes()[1], queries = mask.sizes()[2];
  cuda::pack_mask(mask.scores(), reinterpret_cast<uint32_t*>(to.data()), batch, heads, queries, case_.keys, context_);
  const int64_t row = bit_words(case_.keys);
  return {.data = to.data(),
          .dtype = DType::bits,
          .batch_stride = batch > 1 ? row * queries * heads : 0,
          .head_stride = heads > 1 ? row * queries : 0,
          .query_stride = queries > 1 ? row : 0,
          .key_stride = 1};
}

void Call::make_scores() {
  const Case& c = case_;
  if (!c.ranges.empty()) {
    std::vector<int32_t> ends;
    for_each_index({c.shares_ranges ? 1 : c.batch, 1, c.queries, 1}, [&](Index i) {
      ends.insert(ends.end(), {range_of(c, i[0], i[2]).begin, range_of(c, i[0], i[2]).end});
    });
    params_.problem.ranges = {reinterpret_cast<const Range*>(upload(ends)), c.shares_ranges ? 0 : c.queries};
  }
  if (!c.mask.empty()) {
    Tensor& mask = inputs.emplace("mask", score_tensor(c, DType::boolean, c.mask_layout)).first->second;
    mask.fill([&](Index i) { return pattern_allows(c, c.mask, c.mask_layout, i); });
    params_.problem.mask =
        c.mask_in_bits ? pack_mask(tables_.emplace_back(packed_mask_bytes(), c.exact)) : mask.scores();
  }
  if (c.bias.empty()) return;
  Tensor& bias = inputs.emplace("bias", score_tensor(c, c.bias_dtype, c.bias_layout)).first->second;
  const bool random = c.bias == "normal";
  if (c.timed && random && c.bias_hides.empty()) {
    bias.fill_quickly(seed_of(c, kBias));
  } else {
    bias.fill([&](Index i) -> float {
      if (!c.bias_hides.empty() && !pattern_allows(c, c.bias_hides, c.bias_layout, i)) return c.bias_fill;
      return random ? random_normal(seed_of(c, kBias), i) : 0;
    });
  }
  params_.problem.bias = bias.scores();
  if (c.wants('b')) {
    const ScoreLayout layout = {c.bias_layout.shape, c.bias_layout.order == "dense" ? "dense" : "aligned", 0};
    params_.grad_bias = results.emplace("dbias", score_tensor(c, c.bias_dtype, layout, true)).first->second.scores();
  }
}

namespace {

// A pass asks for the same sizes each time, so later runs allocate nothing.
class ReusedScratch final : public cuda::Allocator {
 public:
  ReusedScratch(std::deque<Buffer>& buffers, bool exact) : buffers_(buffers), exact_(exact) {}

  void* allocate(size_t bytes) override {
    if (next_ == buffers_.size()) buffers_.emplace_back(bytes, exact_);
    if (buffers_[next_].size() != bytes) throw std::logic_error("two runs of a pass asked for different scratch sizes");
    return buffers_[next_++].data();
  }

  cuda::Context lend_to(cuda::Context context) {
    context.allocator = this;
    return context;
  }

 private:
  std::deque<Buffer>& buffers_;
  bool exact_;
  size_t next_ = 0;
};

}  // namespace

void Call::forward() {
  // The NaN of an overlong sequence must be the kernels' own.
  if (std::ranges::any_of(samples_, &Sample::overlong)) results.at("out").fill([](Index) { return 0.f; });
  cuda::run(plan::plan_forward(problem(), bool{params_.logsumexp}, target()),
            {problem(), params_.out, params_.logsumexp, case_.empty_logsumexp},
            ReusedScratch(forward_scratch_, case_.exact).lend_to(context_));
}

void Call::backward() {
  for (const char* name : {"dq", "dk", "dv"}) {
    if (results.contains(name) && std::ranges::any_of(samples_, &Sample::overlong))
      results.at(name).fill([](Index) { return 0.f; });
  }
  // Scores that belong to no sequence are the caller's to zero.
  if (case_.packed() && results.contains("dbias")) results.at("dbias").fill([](Index) { return 0.f; });
  cuda::run(plan::plan_backward(params_, target()), params_,
            ReusedScratch(backward_scratch_, case_.exact).lend_to(context_));
}

void Call::start_over() {
  choose_device(case_, ++runs_);
  for (auto& [name, tensor] : results) tensor.buffer().poison();
  for (Buffer& buffer : forward_scratch_) buffer.poison();
  for (Buffer& buffer : backward_scratch_) buffer.poison();
}

bool Call::scratch_margins_intact() const {
  const auto intact = [](const Buffer& buffer) { return buffer.margins_intact(); };
  return std::ranges::all_of(forward_scratch_, intact) && std::ranges::all_of(backward_scratch_, intact);
}

}  // namespace sdpa_memeff::check
