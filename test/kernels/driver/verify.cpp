// Runs a call and holds each result against float64.
#include <algorithm>
#include <cmath>

#include "driver/reference.h"
#include "driver/verdict.h"

namespace sdpa_memeff::check {
namespace {

// How far the kernels may exceed the error of Reference::rounded. The largest error is the noisier statistic.
constexpr double kRmsFactor = 2, kMaxFactor = 3;

struct Norms {
  double max = 0, squares = 0;
  int64_t count = 0;

  void add(double value) {
    max = std::max(max, std::abs(value));
    squares += value * value;
    ++count;
  }
  double rms() const { return count ? std::sqrt(squares / count) : 0; }
};

// A logsumexp has an absolute error up to 1 and a relative one above, so that a row of finfo.min hides no other's.
double unit_of(const std::string& name, double expected) {
  return name == "lse" ? std::max(1., std::abs(expected)) : 1;
}

// One rounding of a result, which a yardstick of few elements may have been spared by luck. fp32 results also carry
// the two ulps of the hardware's exp2, and the tensor cores' truncation.
double rounding_of(DType dtype) { return dtype == DType::bf16 ? 0x1p-9 : dtype == DType::f16 ? 0x1p-12 : 0x1p-22; }

void compare(const Case& c, const std::string& name, const Array& actual, Reference& reference, Verdict& verdict) {
  const Array &exact = reference.exact.at(name), &rounded = reference.rounded.at(name);
  const auto error_at = [&](Index i) -> double {
    const double skew = name == "dq" ? skew_of(c, i[3]) : name == "dk" ? 1 / skew_of(c, i[3]) : 1;
    const double got = actual[i] * skew, expected = exact[i];
    if (std::isnan(expected)) return std::isnan(got) || got == 0 ? 0 : INFINITY;  // Left to the caller to zero.
    if (got == expected) return 0;
    return std::isfinite(got - expected) ? std::abs(got - expected) / unit_of(name, expected) : INFINITY;
  };
  Norms size, error, yardstick;
  for_each_index(exact.sizes, [&](Index i) {
    error.add(error_at(i));
    const double expected = exact[i], unit = unit_of(name, expected);
    size.add(!std::isfinite(expected) ? 0 : name == "lse" ? 1 : expected);
    yardstick.add(std::isfinite(expected) ? (rounded[i] - expected) / unit : 0);
  });
  const double rounding = rounding_of(name == "lse" ? DType::f32 : c.dtype),
               noise = reference.cancelled[name] * 0x1p-22;
  const double max_limit = kMaxFactor * yardstick.max + 2 * rounding * size.max + noise;
  // A row's elements share their noise. Over many rows its rms is a quarter of its peak, but one row is one draw.
  const double rms_noise = noise / std::min(4., std::sqrt(error.count / exact.sizes[3]));
  const double rms_limit = kRmsFactor * yardstick.rms() + rounding * size.rms() + rms_noise;
  const double share = error.max == 0 ? 0 : std::max(error.max / max_limit, error.rms() / rms_limit);
  verdict.figures += format(" %s %.0e (%.0f%%)", name.c_str(), error.rms() / (size.max ? size.rms() : 1), 100 * share);
  if (!std::isfinite(yardstick.squares)) verdict.faults += "\n  " + name + ": the case overflows even the reference";
  if (share <= 1) return;

  Index low = exact.sizes, high{}, worst{};
  int64_t wrong = 0;
  for_each_index(exact.sizes, [&](Index i) {
    if (error_at(i) > error_at(worst)) worst = i;
    if (error_at(i) <= max_limit) return;
    ++wrong;
    for (int axis = 0; axis < 4; ++axis)
      low[axis] = std::min(low[axis], i[axis]), high[axis] = std::max(high[axis], i[axis]);
  });
  verdict.faults += format("\n  %s[%d, %d, %d, %d] is %.7g, not %.7g; rms error %.2g, limit %.2g", name.c_str(),
                           worst[0], worst[1], worst[2], worst[3], actual[worst], exact[worst], error.rms(), rms_limit);
  if (!wrong) return;
  verdict.faults += format("; %ld of %ld are off by over %.2g, within [%d-%d, %d-%d, %d-%d, %d-%d]", wrong, error.count,
                           max_limit, low[0], high[0], low[1], high[1], low[2], high[2], low[3], high[3]);
}

// Checks that the rows of each overlong sequence are NaN, and replaces its results with those expected.
void settle_overlong(const Case& c, const std::string& name, Array& actual, const Array& exact, Verdict& verdict) {
  const std::vector<Sample> samples = samples_of(c);
  for (int b = 0; b < c.batch; ++b) {
    const Sample& sample = samples[b];
    if (!sample.overlong) continue;
    Index first = {b, 0, 0, 0}, sizes = {1, exact.sizes[1], exact.sizes[2], exact.sizes[3]};
    if (name == "out" || name == "dq") first = {sample.batch, 0, sample.query_start, 0}, sizes[2] = sample.queries;
    if (name == "dk" || name == "dv") first = {0, 0, sample.key_start, 0}, sizes[2] = sample.keys;
    if (c.packs_logsumexp && (name == "lse" || name == "dsinks"))
      first = {0, 0, 0, sample.query_start}, sizes[3] = sample.queries;
    int64_t numbers = 0;
    for_each_index(sizes, [&](Index i) {
      i[0] += first[0], i[2] += first[2], i[3] += first[3];
      numbers += !std::isnan(actual[i]);
      actual[i] = exact[i];
    });
    if (name != "lse" && name != "dbias" && name != "dsinks" && numbers)
      verdict.faults += format("\n  %ld elements of %s in overlong sequence %d are not NaN", numbers, name.c_str(), b);
  }
}

std::string digest_of(const Case& c, const Call& call) {
  const Array out = call.results.at("out").read(), logsumexp = call.results.at("lse").read();
  const int query = c.digest - c.first_query, start = samples_of(c)[0].query_start;
  std::string text;
  for (int head = 0; head < c.heads; ++head) {
    for (int channel = 0; channel < c.value_dim; ++channel)
      text += format("%a", out[{0, head, start + query, channel}]);
    text += format("%a", logsumexp[{0, head, 0, query + (c.packs_logsumexp ? start : 0)}]);
  }
  return format(" digest %zx", std::hash<std::string>()(text));
}

void run(const Case& c, Call& call) {
  call.forward();
  if (!c.gradients.empty()) call.backward();
}

void check_repeats(const Case& c, Call& call, Verdict& verdict) {
  std::map<std::string, Bytes> first;
  for (auto& [name, tensor] : call.results) {
    if (c.repeats > 1 && (c.deterministic || name == "out" || name == "lse")) first[name] = tensor.buffer().read();
  }
  for (int repeat = 1; repeat < c.repeats && verdict.faults.empty(); ++repeat) {
    call.start_over();
    run(c, call);
    for (const auto& [name, bytes] : first) {
      if (call.results.at(name).buffer().read() != bytes) verdict.faults += "\n  " + name + " changed in a later run";
    }
  }
}

}  // namespace

Verdict verify(const Case& c, Call& call) {
  Reference reference = compute_reference(c, call);
  Verdict verdict;
  run(c, call);
  for (const char* name : {"out", "lse", "dq", "dk", "dv", "dbias", "dsinks"}) {
    const auto result = call.results.find(name);
    if (result == call.results.end()) continue;
    Array actual = result->second.read();
    settle_overlong(c, name, actual, reference.exact.at(name), verdict);
    compare(c, name, actual, reference, verdict);
    if (!result->second.surroundings_intact()) verdict.faults += format("\n  memory beside %s was written", name);
  }
  if (c.digest >= 0) verdict.figures += digest_of(c, call);
  if (!call.scratch_margins_intact()) verdict.faults += "\n  memory beside a scratch buffer was written";
  check_repeats(c, call, verdict);
  return verdict;
}

}  // namespace sdpa_memeff::check
