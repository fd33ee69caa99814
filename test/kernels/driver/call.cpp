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

std::vector<int32_t> starts_of(const std::vector<int>& lengths) {
  std::vector<int32_t> starts(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), starts.begin() + 1);
  return starts;
}

}  // namespace

std::vector<Sample> samples_of(const Case& c) {
  const std::vector<int32_t> query_starts = starts_of(c.packed_queries), key_starts = starts_of(c.packed_keys);
  const std::vector<int>& key_counts = c.key_counts.empty() ? c.packed_keys : c.key_counts;
  std::vector<Sample> samples;
  for (int b = 0; b < c.batch; ++b) {
    samples.push_back(c.packed() ? Sample{0, query_starts[b], key_starts[b], c.packed_queries[b], key_counts[b]}
                                 : Sample{b, 0, 0, c.queries, c.keys});
    const bool scores_end = !c.mask.empty() || !c.bias.empty();
    samples[b].overlong = samples[b].queries > c.queries || (samples[b].keys > c.keys && scores_end);
  }
  return samples;
}

bool band_allows(const Case& c, const Sample& sample, int query, int key) {
  const int64_t diagonal = query + (c.band.bottom_right ? sample.keys - sample.queries : 0);
  return key >= diagonal - c.band.before && key <= diagonal + c.band.after;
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
  params_.problem = {c.dtype, c.batch, c.heads, c.key_heads, c.queries, c.keys, c.head_dim, c.value_dim, c.scale};
  params_.problem.band = c.band;
  params_.problem.dropout = c.captured ? capture(dropout_of(c)) : dropout_of(c);
  if (c.packed()) make_packing();
  make_rows();
  make_scores();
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
  const std::vector<int32_t> query_starts = starts_of(case_.packed_queries), key_starts = starts_of(case_.packed_keys);
  params_.problem.varlen = {upload(query_starts),
                            upload(key_starts),
                            case_.key_counts.empty() ? nullptr : upload(case_.key_counts),
                            query_starts.back() + case_.spare_rows,
                            key_starts.back() + case_.spare_rows,
                            case_.unverified};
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
      tensor.fill([&](Index i) { return written[i] ? shape(random_normal(seed_of(c, stream), i), i[3]) : NAN; });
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
  params_.out = result("out", {batch, c.heads, queries, c.value_dim});

  const Index stats = {c.batch, c.heads, 1, round_up(c.queries, c.logsumexp_multiple)};
  if (c.saves_logsumexp) {
    params_.logsumexp = results.try_emplace("lse", DType::f32, stats, Layout{}, c.exact).first->second.stats();
  }
  if (c.gradients.empty()) return;
  params_.grad_out =
      input("do", {batch, c.heads, queries, c.value_dim}, kGradOut, [&](double x, int) { return x * c.grad_scale; });
  if (c.wants('q')) params_.grad_query = result("dq", {batch, c.heads, queries, c.head_dim});
  if (c.wants('k')) params_.grad_key = result("dk", {batch, c.key_heads, keys, c.head_dim});
  if (c.wants('v')) params_.grad_value = result("dv", {batch, c.key_heads, keys, c.value_dim});
  if (c.wants('l')) {
    Tensor& tensor = inputs.try_emplace("dlse", DType::f32, stats, Layout{}, c.exact).first->second;
    tensor.fill([&](Index i) {
      return i[3] < samples_[i[0]].queries ? random_normal(seed_of(c, kGradLogsumexp), i) * c.grad_scale : NAN;
    });
    params_.grad_logsumexp = tensor.stats();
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
