#include "driver/reference.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace sdpa_memeff::check {
namespace {

using Arrays = std::map<std::string, Array>;

// Small calls must keep their accuracy even where TF32 is allowed.
bool may_use_tf32(const Case& c) {
  return c.tf32 && smaller(c.queries, c.keys) >= 256 && smaller(c.head_dim, c.value_dim) >= 32;
}

template <class Real>
struct Matrix {
  int rows, columns;
  std::vector<Real> values = std::vector<Real>(int64_t{rows} * columns);

  Real& operator()(int row, int column) { return values[int64_t{row} * columns + column]; }
  const Real& operator()(int row, int column) const { return values[int64_t{row} * columns + column]; }

  void each(const auto& visit) {
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < columns; ++column) visit(row, column, (*this)(row, column));
    }
  }

  Matrix transposed() const {
    Matrix result{columns, rows};
    result.each([&](int row, int column, Real& value) { value = (*this)(column, row); });
    return result;
  }

  [[gnu::target_clones("avx2", "default")]] static void add_multiple(Real* __restrict to, const Real* from, Real factor,
                                                                     int count) {
    for (int i = 0; i < count; ++i) to[i] += factor * from[i];
  }

  Matrix operator*(const Matrix& other) const {
    Matrix result{rows, other.columns};
    for (int row = 0; row < rows && other.columns; ++row) {
      for (int k = 0; k < columns; ++k) {
        if ((*this)(row, k) != 0) add_multiple(&result(row, 0), &other(k, 0), (*this)(row, k), other.columns);
      }
    }
    return result;
  }
};

// One head of one sample. With Real = double nothing is rounded.
template <class Real>
class Head {
 public:
  Head(const Case& c, const Dropout& dropout, const Arrays& inputs, const Sample& sample, int b, int h)
      : c_(c), inputs_(inputs), sample_(sample), b_(b), h_(h), key_head_(h / (c.heads / c.key_heads)) {
    const DropoutStream stream(dropout);
    keep_.each([&](int i, int j, Real& keep) {
      keep = !dropout || stream.draw_one(b * c.heads + h, i, j) >= dropout.threshold;
    });
    for (int i = 0; i < sample.queries && !c.ranges.empty(); ++i) ranges_.push_back(range_of(c, b, i));
    keep_scale_ = c.dropout < 1 ? 1 / (1 - c.dropout) : 0;
  }

  void forward(Arrays& results) {
    Matrix<Real> scores = q_ * k_.transposed();
    scores.each([&](int i, int j, Real& score) {
      const Real squashed = c_.softcap ? squash(score * c_.scale / c_.softcap) : 0;
      derivative_(i, j) = 1 - squashed * squashed;
      score = visible(i, j) ? (c_.softcap ? c_.softcap * squashed : score * c_.scale) + bias(i, j) - alibi(i, j)
                            : -INFINITY;
    });
    const Real sink = c_.sinks ? inputs_.at("sinks")[{0, h_}] : -INFINITY;
    Matrix<Real> weights = scores;
    std::vector<Real> sums(sample_.queries);
    for (int i = 0; i < sample_.queries; ++i) {
      Real highest = sink, &sum = sums[i];
      for (int j = 0; j < sample_.keys; ++j) highest = std::max(highest, scores(i, j));
      const bool empty = highest == -INFINITY;
      if (empty) highest = 0;
      for (int j = 0; j < sample_.keys; ++j) sum += weights(i, j) = std::exp(scores(i, j) - highest);
      sum += std::exp(sink - highest);
      if (sum == 0) sum = 1;
      const Real logsumexp = highest + std::log(sum);
      const bool replayed = !kExact && (c_.bias.empty() || std::abs(logsumexp) <= kLargeLogsumexp);
      for (int j = 0; j < sample_.keys; ++j) {
        p_(i, j) = replayed ? std::exp(scores(i, j) - logsumexp) : weights(i, j) / sum;
      }
      sink_weights_[i] = std::exp(sink - logsumexp);
      if (c_.saves_logsumexp) results["lse"][stat_index(i)] = empty ? c_.empty_logsumexp : logsumexp;
    }
    weights.each([&](int i, int j, Real& weight) { weight = operand(weight * keep_(i, j)); });
    out_ = weights * v_;
    out_.each([&](int i, int, Real& value) { value = stored(value * keep_scale_ / sums[i]); });
    add_to(results["out"], out_, h_, sample_.query_start, 1);
  }

  void backward(Arrays& results, std::map<std::string, double>& cancelled) {
    Matrix<Real> grad_out = load("do", h_, sample_.query_start, sample_.queries);
    std::vector<Real> delta(sample_.queries);
    out_.each([&](int i, int channel, Real value) { delta[i] += value * inputs_.at("do")[query_index(i, channel)]; });
    for (int i = 0; i < sample_.queries && c_.wants('l'); ++i) delta[i] -= inputs_.at("dlse")[stat_index(i)];
    for (int i = 0; i < sample_.queries && c_.wants('s'); ++i)
      results["dsinks"][stat_index(i)] = -sink_weights_[i] * delta[i];

    Matrix<Real> grad_scores = grad_out * v_.transposed();
    if (kExact) note_cancellation(grad_scores, cancelled);
    grad_scores.each([&](int i, int j, Real& value) {
      value = p_(i, j) * (value * keep_(i, j) * keep_scale_ - delta[i]);
      if (c_.wants('b')) results["dbias"][{b_, h_, i, j}] += value;
      value = operand(value * derivative_(i, j));
    });
    p_.each([&](int i, int j, Real& value) { value = operand(value * keep_(i, j)); });
    if (c_.wants('q')) add_to(results["dq"], grad_scores * k_, h_, sample_.query_start, c_.scale);
    if (c_.wants('k')) add_to(results["dk"], grad_scores.transposed() * q_, key_head_, sample_.key_start, c_.scale);
    if (c_.wants('v')) add_to(results["dv"], p_.transposed() * grad_out, key_head_, sample_.key_start, keep_scale_);
  }

 private:
  static constexpr bool kExact = std::is_same_v<Real, double>;

  Real stored(Real value) const { return kExact ? value : round_to(c_.dtype, value); }

  Real operand(Real value) const {
    if (kExact || c_.dtype != DType::f32 || !may_use_tf32(c_)) return stored(value);
    return std::bit_cast<float>(std::bit_cast<uint32_t>(static_cast<float>(value)) & 0xffffe000);
  }

  // Beside 16-bit inputs, the hardware's tanh has 16 good bits.
  Real squash(Real value) const {
    if (kExact || c_.dtype == DType::f32) return std::tanh(value);
    return std::bit_cast<float>((std::bit_cast<uint32_t>(std::tanh(static_cast<float>(value))) + 0x80) & ~0xffu);
  }

  Index query_index(int i, int channel) const { return {sample_.batch, h_, sample_.query_start + i, channel}; }
  Real bias(int i, int j) const { return bias_ ? (*bias_)[{b_, h_, i, j}] : 0; }
  Index stat_index(int i) const { return {b_, h_, 0, i + (c_.packs_logsumexp ? sample_.query_start : 0)}; }
  Real alibi(int i, int j) const {
    return slopes_ ? (*slopes_)[{b_, h_}] * std::abs(i + sample_.keys - sample_.queries - j) : 0;
  }
  bool visible(int i, int j) const {
    return band_allows(c_, sample_, i, j) && (ranges_.empty() || ranges_[i].contains(j)) &&
           (!mask_ || (*mask_)[{b_, h_, i, j}]);
  }
  const Array* find(const char* name) const { return inputs_.contains(name) ? &inputs_.at(name) : nullptr; }

  Matrix<Real> load(const char* name, int head, int start, int rows) const {
    const Array& from = inputs_.at(name);
    Matrix<Real> matrix{rows, from.sizes[3]};
    matrix.each([&](int i, int j, Real& value) { value = operand(from[{sample_.batch, head, start + i, j}]); });
    return matrix;
  }

  void add_to(Array& to, Matrix<Real> from, int head, int start, Real factor) const {
    from.each([&](int i, int j, Real value) {
      double& sum = to[{sample_.batch, head, start + i, j}];
      sum = (std::isnan(sum) ? 0 : sum) + value * factor;
    });
  }

  // The gradient of a score is the difference of two terms, each about as large as P times a typical dO . V.
  void note_cancellation(const Matrix<Real>& grad_p, std::map<std::string, double>& cancelled) {
    const double typical = std::sqrt(c_.value_dim) * c_.value_scale * c_.grad_scale;
    std::vector<double> by_query(sample_.queries), by_key(sample_.keys);
    p_.each([&](int i, int j, Real p) {
      const double term = p * (std::abs(grad_p(i, j)) + typical) * keep_scale_;
      by_query[i] += term * term;
      by_key[j] += term * term;
    });
    const auto largest = [](const auto& values) {
      double found = 0;
      for (double value : values) found = std::max(found, std::abs(value));
      return found;
    };
    const auto note = [&](const char* name, double size) { cancelled[name] = std::max(cancelled[name], size); };
    note("dq", std::sqrt(largest(by_query)) * std::abs(c_.scale) * largest(k_.values));
    note("dk", std::sqrt(largest(by_key) * c_.heads / c_.key_heads) * std::abs(c_.scale) * largest(q_.values));
    note("dsinks", largest(sink_weights_) * typical * keep_scale_);
    note("dbias", std::sqrt(std::max(largest(by_query), largest(by_key))));
  }

  const Case& c_;
  const Arrays& inputs_;
  const Sample& sample_;
  const int b_, h_, key_head_;
  const Array *const mask_ = find("mask"), *const bias_ = find("bias"), *const slopes_ = find("slopes");
  std::vector<Range> ranges_;
  std::vector<Real> sink_weights_ = std::vector<Real>(sample_.queries);
  Matrix<Real> derivative_{sample_.queries, sample_.keys};  // Of the cap.
  const Matrix<Real> q_ = load("q", h_, sample_.query_start, sample_.queries);
  const Matrix<Real> k_ = load("k", key_head_, sample_.key_start, sample_.keys);
  const Matrix<Real> v_ = load("v", key_head_, sample_.key_start, sample_.keys);
  Matrix<Real> keep_{sample_.queries, sample_.keys}, p_{sample_.queries, sample_.keys}, out_{};
  Real keep_scale_;
};

template <class Real>
Arrays attend(const Case& c, const Call& call, const Arrays& inputs, std::map<std::string, double>& cancelled) {
  Arrays results;
  for (const auto& [name, tensor] : call.results) {
    std::vector<double>& values = results.emplace(name, tensor.sizes()).first->second.values;
    const bool is_left = name == "dsinks" || (!c.key_counts.empty() && (name == "dk" || name == "dv"));
    std::ranges::fill(values, is_left ? NAN : name == "lse" ? INFINITY : 0);
  }
  if (c.packs_logsumexp && c.saves_logsumexp) {
    for_each_index({1, c.heads, 1, call.problem().varlen.query_rows},
                   [&](Index i) { results["lse"][i] = c.empty_logsumexp; });
  }
  const std::vector<Sample> samples = samples_of(c);
  for (int b = 0; b < c.batch; ++b) {
    for (int h = 0; h < c.heads && !samples[b].overlong; ++h) {
      Head<Real> head(c, dropout_of(c), inputs, samples[b], b, h);
      head.forward(results);
      if (!c.gradients.empty()) head.backward(results, cancelled);
    }
  }
  return results;
}

}  // namespace

Reference compute_reference(const Case& c, const Call& call) {
  Arrays inputs;
  for (const auto& [name, tensor] : call.inputs) inputs[name] = tensor.read();
  for (const char* name : {"k", "v"}) {  // Unwritten keys must have no effect, so any number will do.
    std::ranges::replace_if(inputs[name].values, [](double value) { return std::isnan(value); }, 0.);
  }
  // The skew is in powers of two, so taking it out here and of the gradients changes no bit but the exponents.
  Array &q = inputs["q"], &k = inputs["k"];
  for_each_index(q.sizes, [&](Index i) { q[i] /= skew_of(c, i[3]); });
  for_each_index(k.sizes, [&](Index i) { k[i] *= skew_of(c, i[3]); });

  Reference reference;
  reference.exact = attend<double>(c, call, inputs, reference.cancelled);
  reference.rounded = attend<float>(c, call, inputs, reference.cancelled);
  for (auto& [name, array] : reference.rounded) {
    const DType dtype = name == "lse" || name == "dsinks" ? DType::f32 : name == "dbias" ? c.bias_dtype : c.dtype;
    for (double& value : array.values) value = round_to(dtype, value);
  }
  return reference;
}

}  // namespace sdpa_memeff::check
