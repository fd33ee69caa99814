// Times both passes on a GPU. Only visible pairs count as work, and a backward pass as 2.5 forward passes.
#include <algorithm>

#include "driver/verdict.h"

namespace sdpa_memeff::check {
namespace {

// Estimated from every eleventh row once there are many.
double visible_pairs(const Case& c) {
  const std::vector<Sample> samples = samples_of(c);
  const bool heads_differ = (!c.mask.empty() && c.mask_layout.shape.find('h') != std::string::npos) ||
                            (!c.bias_hides.empty() && c.bias_layout.shape.find('h') != std::string::npos);
  const int heads = heads_differ ? c.heads : 1;
  double pairs = 0;
  for (int b = 0; b < c.batch; ++b) {
    const Sample& sample = samples[b];
    const int step = sample.queries > 512 ? 11 : 1, rows = (sample.queries + step / 2) / step;
    int64_t count = 0;
    for_each_index({1, heads, rows, sample.keys}, [&](Index i) {
      i = {b, i[1], i[2] * step + step / 2, i[3]};
      count += band_allows(c, sample, i[2], i[3]) && (c.mask.empty() || pattern_allows(c, c.mask, c.mask_layout, i)) &&
               (c.bias_hides.empty() || pattern_allows(c, c.bias_hides, c.bias_layout, i));
    });
    if (rows) pairs += static_cast<double>(count) * sample.queries / rows * c.heads / heads;
  }
  return pairs;
}

// Queues all runs at once, so that the host's time shows only where it exceeds the GPU's.
std::vector<float> time_runs(int runs, const std::function<void()>& pass) {
  std::vector<cudaEvent_t> events(runs + 1);
  for (cudaEvent_t& event : events) cuda::check(cudaEventCreate(&event), "creating an event");
  for (cudaEvent_t event : events) {
    pass();
    cuda::check(cudaEventRecord(event), "recording an event");
  }
  cuda::check(cudaDeviceSynchronize(), "running");
  std::vector<float> times(runs);
  for (int i = 0; i < runs; ++i) cuda::check(cudaEventElapsedTime(&times[i], events[i], events[i + 1]), "timing");
  for (cudaEvent_t event : events) cudaEventDestroy(event);
  return times;
}

double median_milliseconds(const std::function<void()>& pass) {
  constexpr float kBudgetMilliseconds = 50;
  const int runs = std::clamp(kBudgetMilliseconds / time_runs(1, pass)[0], 5.f, 100.f);
  std::vector<float> times = time_runs(runs, pass);
  std::ranges::sort(times);
  return times[runs / 2];
}

}  // namespace

Verdict measure(const Case& c, Call& call) {
  const double flops = 2 * visible_pairs(c) * (c.head_dim + c.value_dim);
  const double forward = median_milliseconds([&] { call.forward(); });
  Verdict verdict{format(" forward %.4f ms %.0f TFLOP/s", forward, flops / forward / 1e9)};
  if (c.gradients.empty()) return verdict;
  const double backward = median_milliseconds([&] { call.backward(); });
  verdict.figures += format(", backward %.4f ms %.0f TFLOP/s", backward, 2.5 * flops / backward / 1e9);
  return verdict;
}

}  // namespace sdpa_memeff::check
