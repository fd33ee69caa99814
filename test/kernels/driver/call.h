// A case made real: its tensors on the device, and the two passes over them.
#pragma once

#include <deque>
#include <map>
#include <string>

#include "cuda/passes/utilities.h"
#include "cuda/run.h"
#include "driver/case.h"
#include "driver/tensor.h"

namespace sdpa_memeff::check {

// Where a sample's rows lie in the tensors, worked out without the code under test.
struct Sample {
  int batch;  // The index in the first dimension of Q, K and V.
  int query_start, key_start, queries, keys;
  bool overlong =
      false;  // Longer than the call allows for, or short of a page. Its output and its rows of gradients must be NaN.
};
std::vector<Sample> samples_of(const Case& c);

bool band_allows(const Case& c, const Sample& sample, int query, int key);
Range range_of(const Case& c, int batch, int query);
bool pattern_allows(const Case& c, const std::string& pattern, const ScoreLayout& layout, Index index);

// The factor that `skew` puts on a channel of Q and of K's gradient.
double skew_of(const Case& c, int channel);

Dropout dropout_of(const Case& c);

class Call {
 public:
  explicit Call(const Case& c);

  void forward();
  void backward();
  void start_over();  // Poisons the results and the scratch memory again.

  const Problem& problem() const { return params_.problem; }
  plan::Target target() const { return case_.target(context_.device); }
  std::string describe() const { return plan::describe(problem(), case_.saves_logsumexp, case_.wants('b'), target()); }
  bool scratch_margins_intact() const;
  ScoreView pack_mask(Buffer& to) const;
  size_t packed_mask_bytes() const;

  std::map<std::string, Tensor> inputs;   // q, k, v, mask, bias, slopes, sinks, do, dlse
  std::map<std::string, Tensor> results;  // out, lse, dq, dk, dv, dbias, dsinks

 private:
  void make_rows();
  void make_scores();
  void make_packing();
  void make_pages();
  void make_head_scores();
  Array find_written_keys(Index sizes) const;
  Dropout capture(const Dropout& dropout);
  const int32_t* upload(const std::vector<int32_t>& values);

  const Case& case_;
  const std::vector<Sample> samples_;
  cuda::Context context_;
  BackwardParams params_{};
  unsigned runs_ = 0;
  std::deque<Buffer> tables_, forward_scratch_, backward_scratch_;
};

}  // namespace sdpa_memeff::check
