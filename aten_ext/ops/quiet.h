#pragma once

#include <c10/util/Exception.h>

namespace sdpa_memeff::ops {

// Drops the warnings that PyTorch raises on this thread while it lives.
class QuietScope : c10::WarningHandler {
  void process(const c10::Warning&) override {}

  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace sdpa_memeff::ops
