// One line of a case list: the description of an attention call. The keys are listed in kCaseHelp.
#pragma once

#include <string>
#include <vector>

#include "plan/plan.h"

namespace sdpa_memeff::check {

extern const char* const kCaseHelp;

// How a mask or a bias lies in memory.
struct ScoreLayout {
  std::string shape;  // The letters of "bhqk" that are not broadcast.
  std::string order;
  int offset;  // In elements, from an aligned address.
};

struct Case {
  std::string text;
  std::string operation;

  DType dtype;
  int batch, heads, key_heads, head_dim, value_dim;
  int queries, keys;  // When packed, what the call claims to be the longest.
  float scale, softcap;
  std::string alibi, ranges;
  std::optional<double> sinks;
  bool shares_ranges, batch_invariant, packs_logsumexp;
  int page, bad_page;  // 0 and -1 for none.
  int first_query, digest;
  std::string layout, shared_keys;
  bool latent;
  Band band;
  std::vector<int> packed_queries, packed_keys, key_counts;
  int spare_rows, leading_rows;
  bool unverified;

  std::string mask, bias, bias_hides;
  ScoreLayout mask_layout, bias_layout;
  bool mask_in_bits;
  DType bias_dtype;
  float bias_fill;
  int span;
  int unwritten_after;  // Negative if every key is written.
  double dropout;
  bool captured;

  std::string gradients;
  bool saves_logsumexp;
  int logsumexp_multiple;
  float empty_logsumexp;

  unsigned seed;
  double magnitude, shift, value_scale, grad_scale;
  int skew;

  bool deterministic, tf32, portable, tiles, exact, timed;
  int compute_capability, multiprocessors, repeats;
  unsigned schedule;
  std::optional<plan::Forced> forced;

  bool packed() const { return !packed_queries.empty(); }
  plan::Target target(const Device& device) const {
    return {device, deterministic, tf32, portable || compute_capability != 90, tiles, forced};
  }
  int shared_memory() const { return 1024 * (compute_capability == 90 ? 227 : compute_capability == 80 ? 163 : 99); }
  bool wants(char gradient) const { return gradients.find(gradient) != std::string::npos; }
};

// The cases that a line stands for: one for each combination of its comma-separated values. Of two values for one key,
// the later counts.
std::vector<Case> parse_cases(const std::string& line);

}  // namespace sdpa_memeff::check
