// What turns the product of a query and a key into their score. Every kernel, on every device, goes through this:
//
//   score = cap(scale * product) + bias - slope * |distance of the key from the query's diagonal|
#pragma once

#include "core/views.h"

namespace sdpa_memeff {

struct ScoreMod {
  float scale;
  float softcap = 0;  // If not 0, cap(s) is softcap * tanh(s / softcap).
  HeadView alibi;     // The slopes. Their diagonal ends at a sequence's last key, whatever the band's does.

  // Under a cap, a product is first squashed to tanh(product * tanh_factor()). Either way it is then multiplied by
  // factor(). The two steps are apart so that a kernel can ask about the cap once for a whole tile.
  SDPA_HOST_DEVICE float tanh_factor() const { return scale * reciprocal(softcap); }
  SDPA_HOST_DEVICE float factor() const { return softcap ? softcap : scale; }
  SDPA_HOST_DEVICE float squash(float product) const { return softcap ? tanhf(product * tanh_factor()) : product; }
  SDPA_HOST_DEVICE float score(float squashed) const { return squashed * factor(); }
  SDPA_HOST_DEVICE float score(float squashed, float bias) const { return multiply_add(squashed, factor(), bias); }
  SDPA_HOST_DEVICE static float with_alibi(float score, float slope, float distance) {
    return multiply_add(-slope, fabsf(distance), score);
  }

  // Whether the score's derivative by scale * product is 1, so that one matrix is the gradient of both the bias and
  // the products. The scale itself is applied once, to dQ and dK.
  SDPA_HOST_DEVICE bool is_linear() const { return !softcap; }
  // That derivative otherwise.
  SDPA_HOST_DEVICE static float derivative(float squashed) { return multiply_add(-squashed, squashed, 1.f); }

  // The largest size that a score without its bias and its slope can have, if its product is at most this large.
  SDPA_HOST_DEVICE float bound(float product) const { return fabsf(scale) * product; }

  SDPA_HOST_DEVICE bool only_scales() const {
    const auto& [multiplier, cap, slopes] = *this;  // So a new member does not compile. Give it its part above.
    return !cap && !slopes;
  }
  // Whether a kernel may skip all this, and leave the scale to the softmax's exponential, where it costs nothing.
  SDPA_HOST_DEVICE bool is_plain() const { return only_scales() && scale >= 1e-20f; }

  // For products of operands that were scaled beforehand.
  SDPA_HOST_DEVICE ScoreMod with_scale(float remaining) const {
    ScoreMod changed = *this;
    changed.scale = remaining;
    return changed;
  }
};

}  // namespace sdpa_memeff
