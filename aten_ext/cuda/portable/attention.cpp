#include "cuda/portable/attention.h"

#include <stdexcept>

namespace sdpa_memeff::portable {
namespace {

[[noreturn]] void refuse() { throw std::runtime_error("sdpa_memeff: this build has no portable kernels"); }

}  // namespace

void forward(const ForwardParams&, const cuda::Context&) { refuse(); }
void backward(const BackwardParams&, const cuda::Context&) { refuse(); }
cuda::Description describe(const Problem&, const cuda::Device&, const cuda::Settings&) { refuse(); }

}  // namespace sdpa_memeff::portable
