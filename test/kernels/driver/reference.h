// Attention and its gradients on the host, straight from the definition.
#pragma once

#include "driver/call.h"

namespace sdpa_memeff::check {

struct Reference {
  // By the names of Call::results. What is left to the caller to zero is NaN.
  std::map<std::string, Array> exact;
  // The same in fp32, rounding only where every tensor-core kernel must. Its error is the yardstick.
  std::map<std::string, Array> rounded;
  // The size of the terms that cancel in a gradient. Even an exact zero may be off by some fp32 ulps of this.
  std::map<std::string, double> cancelled;
};

Reference compute_reference(const Case& c, const Call& call);

}  // namespace sdpa_memeff::check
