// What turns the product of a query and a key into their score. Every kernel, on every device, goes through this.
#pragma once

#include "core/host_device.h"

namespace sdpa_memeff {

struct ScoreMod {
  float scale;

  SDPA_HOST_DEVICE float score(float product) const { return product * scale; }
  SDPA_HOST_DEVICE float score(float product, float bias) const { return multiply_add(product, scale, bias); }

  // The score's derivative by scale * product. The scale itself is applied once, to dQ and dK.
  SDPA_HOST_DEVICE float slope(float /*product*/) const { return 1.f; }
  // Whether every slope is 1, so that one matrix is the gradient of both the bias and the products.
  SDPA_HOST_DEVICE bool is_linear() const { return true; }

  // The largest size that a score without its bias can have, if its product is at most this large.
  SDPA_HOST_DEVICE float bound(float product) const { return fabsf(scale) * product; }

  // Whether a kernel may skip score(), and leave the scale to the softmax's exponential, where it costs nothing.
  SDPA_HOST_DEVICE bool is_plain() const {
    const auto& [factor] = *this;  // So a new member does not compile. Give it its part in every function here.
    return factor >= 1e-20f;
  }

  // For products of operands that were scaled beforehand.
  SDPA_HOST_DEVICE ScoreMod with_scale(float remaining) const {
    ScoreMod changed = *this;
    changed.scale = remaining;
    return changed;
  }
};

}  // namespace sdpa_memeff
