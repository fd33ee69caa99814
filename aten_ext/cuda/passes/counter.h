// The counter from which the blocks of an attention kernel take their items.
#pragma once

#include "cuda/context.h"

namespace sdpa_memeff::passes {

// By a kernel, because the next one can get ready beside that, but not beside a memset.
void clear_counter(int* counter, const cuda::Context& context);

}  // namespace sdpa_memeff::passes
