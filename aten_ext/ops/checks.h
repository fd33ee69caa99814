// Each check throws unless the call is well formed. All but check_call() take symbolic sizes.
#pragma once

#include "ops/call.h"

namespace sdpa_memeff::ops {

// When packed, `batch` counts sequences and the lengths are the bounds. When paged, `keys` is what a row of the table
// has room for.
struct Sizes {
  int64_t batch;
  int64_t heads;
  int64_t queries;
  int64_t keys;
};

// For calls of any rank. Both return the output's sizes without its last two.
at::SymDimVector check_user_call(const UserCall& call);
at::SymDimVector check_unfolded_call(const Call& call, bool enable_gqa);

// For a 4-D call that is about to run, and for one whose tensors may hold no data. Both know the kernels' limits.
Sizes check_call(const Call& call);
void check_call_without_data(const Call& call);

// Throws if sequences with offsets on the CPU share keys, whose gradients the kernels could not add up.
void check_keys_are_disjoint(const Call& call);

// Throws if a real tensor's storage ends before its last element, as after FSDP has freed it. It may be undefined.
void check_storage(const char* name, const at::Tensor& tensor);
// The same for a tensor that may be fake or wrapped, which passes.
void check_storage_if_plain(const char* name, const at::Tensor& tensor);

}  // namespace sdpa_memeff::ops
