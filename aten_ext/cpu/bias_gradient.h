// The gradient of the bias, at the bias's own size.
#pragma once

#include "cpu/gradient_tile.h"

namespace sdpa_memeff::cpu {

// Each task owns one tile of the gradient, and recomputes every tile of scores that is summed into it. That costs two
// more matrix products than sharing the main pass would, but needs no locks and no copy of the gradient for each
// thread.
void write_bias_gradient(const BackwardParams& params, const Matrix<RowSummary>& summaries);

}  // namespace sdpa_memeff::cpu
