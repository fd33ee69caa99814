#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/native/transformers/cuda/sdp_utils.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/hash.h>
#include <cuda.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <vector>

#include "cuda/passes/utilities.h"
#include "cuda/run.h"
#include "ops/backend.h"
#include "ops/staging.h"
#include "ops/switch.h"

namespace sdpa_memeff::ops {
namespace {

Device read_device(c10::DeviceIndex index) {
  const auto read = [index](cudaDeviceAttr attribute) {
    int value = 0;
    C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, attribute, index));
    return value;
  };
  return {.compute_capability = 10 * read(cudaDevAttrComputeCapabilityMajor) + read(cudaDevAttrComputeCapabilityMinor),
          .multiprocessors = read(cudaDevAttrMultiProcessorCount),
          .shared_memory = read(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

plan::Target target_for(Device device, DType dtype, bool deterministic = false) {
  const at::Context& torch = at::globalContext();
  device.multiprocessors -= std::clamp(torch._SMCarveout_EXPERIMENTAL().value_or(0), 0, device.multiprocessors - 1);
  const bool force_portable = switches.force_portable.load(std::memory_order_relaxed);
  if (force_portable) device.shared_memory = std::min(device.shared_memory, switches.portable_memory.load());
  // Unlike allowTF32CuBLAS(), this does not throw when a program has mixed PyTorch's two ways of setting it.
  const bool allow_tf32 =
      dtype == DType::f32 && !at::NoTF32Guard::should_disable_tf32() &&
      torch.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) == at::Float32Precision::TF32;
  return {.device = device,
          .deterministic = deterministic || torch.deterministicAlgorithms(),
          .allow_tf32 = allow_tf32,
          .force_portable = force_portable,
          .force_tiles = switches.force_tiles.load(std::memory_order_relaxed),
          .forced = switches.forced,
          .tuning = &switches.tuning};
}

// The driver's function is found at run time, so that the library loads on a machine without a driver.
bool has_current_context() {
  static const auto get_current = [] {
    void* function = nullptr;
    C10_CUDA_CHECK(cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &function, 12000, cudaEnableDefault, nullptr));
    TORCH_CHECK(function, "sdpa_memeff: the CUDA driver has no cuCtxGetCurrent");
    return reinterpret_cast<decltype(&cuCtxGetCurrent)>(function);
  }();
  CUcontext context = nullptr;
  return get_current(&context) == CUDA_SUCCESS && context != nullptr;
}

// Goes back to the caching allocator when the call returns, which hands it out again only for later work on this
// stream. Small requests share a slab, because each trip to that allocator shows in the host time of a small call.
class Scratch final : public cuda::Allocator {
 public:
  void* allocate(size_t bytes) override {
    if (bytes == 0 || bytes > kSmallBytes) return new_block(bytes);
    bytes = round_up(bytes, kAlignment);
    // The pieces of up to four fp32 tensors follow each other, and are often of one size.
    if (bytes > left_) slab_ = new_block(left_ = std::max(kSmallBytes, 4 * bytes));
    return slab_ + (left_ -= bytes);
  }

 private:
  static constexpr size_t kSmallBytes = 256 << 10, kAlignment = 512;

  char* new_block(size_t bytes) {
    return static_cast<char*>(blocks_.emplace_back(c10::cuda::CUDACachingAllocator::get()->allocate(bytes)).get());
  }

  c10::SmallVector<c10::DataPtr, 8> blocks_;
  char* slab_ = nullptr;
  size_t left_ = 0;  // At its start.
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(c10::DeviceIndex index)
      : index_(index), device_(read_device(index)), has_kernels_(cuda::has_kernels_for(device_)) {}

  bool has_kernels() const { return has_kernels_; }
  int compute_capability() const override { return device_.compute_capability; }

  at::Tensor empty(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) const override {
    return at::detail::empty_strided_generic(sizes, strides, c10::cuda::CUDACachingAllocator::get(),
                                             c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype);
  }

  RandomState draw(bool has_dropout) const override {
    if (!has_dropout) return is_capturing() ? empty_random_state() : host_random_state(0, 0);
    const at::PhiloxCudaState state = advance_generator(kOffsetStep);
    if (!state.captured_) return host_random_state(state.seed_.val, state.offset_.val);
    RandomState saved = empty_random_state();
    cuda::save_generator_state(state.seed_.ptr, state.offset_.ptr, state.offset_intragraph_,
                               saved.seed.mutable_data_ptr<int64_t>(), saved.offset.mutable_data_ptr<int64_t>(),
                               stream());
    return saved;
  }

  std::optional<uint64_t> generator_fingerprint() const override {
    const at::PhiloxCudaState state = advance_generator(0);
    if (state.captured_) return std::nullopt;
    return c10::twang_mix64(c10::twang_mix64(state.seed_.val) + state.offset_.val);
  }

  void forward(const ForwardParams& params) const override {
    run(plan::plan_forward(params.problem, bool{params.logsumexp}, target_for(device_, params.problem.dtype)), params);
  }
  void backward(const BackwardParams& params, bool deterministic) const override {
    run(plan::plan_backward(params, target_for(device_, params.problem.dtype, deterministic)), params);
  }

  void fill_uniforms(float* uniforms, int64_t batch_heads, Range queries, int keys,
                     const Dropout& dropout) const override {
    cuda::fill_dropout_uniforms(uniforms, batch_heads, queries, keys, dropout, stream());
  }

  void copy_scores(const at::Tensor& from, const at::Tensor& to) const override {
    const auto size = [&](int dim) { return static_cast<int>(to.size(dim)); };
    cuda::copy_scores(score_view(from), score_view(to), size(0), size(1), size(2), size(3), stream());
  }

  void pack_mask(const ScoreView& from, uint32_t* to, int batch, int heads, int queries, int keys) const override {
    Scratch scratch;
    cuda::pack_mask(from, to, batch, heads, queries, keys,
                    {.device = device_, .stream = stream(), .allocator = &scratch});
  }

  std::string describe(const Problem& problem, bool trains, bool needs_grad_bias, bool deterministic) const override {
    return plan::describe(problem, trains, needs_grad_bias, target_for(device_, problem.dtype, deterministic));
  }

  bool stock_accepts(plan::StockBackend backend, const UserCall& call) const override {
    const sdp::sdp_params params{call.query,     call.key,       call.value,     if_defined(call.mask),
                                 call.dropout_p, call.is_causal, call.enable_gqa};
    if (backend == plan::StockBackend::efficient) return sdp::can_use_mem_efficient_attention(params, /*debug=*/false);
    return backend == plan::StockBackend::flash ? sdp::can_use_flash_attention(params, /*debug=*/false)
                                                : sdp::can_use_cudnn_attention(params, /*debug=*/false);
  }

 private:
  cudaStream_t stream() const {
    // A new thread, such as autograd's, has a current device but no current context until something binds one, and
    // the driver needs one to encode a tensor map. One that is current stays, because it may be a green context.
    if (!has_current_context()) C10_CUDA_CHECK(cudaSetDevice(index_));
    return c10::cuda::getCurrentCUDAStream(index_).stream();
  }

  bool is_capturing() const {
    cudaStreamCaptureStatus status;
    C10_CUDA_CHECK(cudaStreamIsCapturing(stream(), &status));
    return status != cudaStreamCaptureStatusNone;
  }

  // Everything that a captured graph returns must be on the device, even if nobody will read it.
  RandomState empty_random_state() const {
    const auto scalar = [this] {
      const at::Tensor marked = empty({kCapturedStateBytes / sizeof(int64_t)}, {1}, at::kLong);
      marked.unsafeGetTensorImpl()->set_sizes_contiguous({});
      return marked;
    };
    return {scalar(), scalar()};
  }

  // Returns the state from before.
  at::PhiloxCudaState advance_generator(uint64_t step) const {
    at::Generator generator = at::cuda::detail::getDefaultCUDAGenerator(index_);
    const std::lock_guard lock(generator.mutex());
    return generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(step);
  }

  template <class Plan, class Params>
  void run(const Plan& plan, const Params& params) const {
    Scratch scratch;
    cuda::run(plan, params, {.device = device_, .stream = stream(), .allocator = &scratch});
  }

  c10::DeviceIndex index_;
  Device device_;
  bool has_kernels_;
};

// Takes the members of plan::Tuning in their order.
void set_tuning(at::ArrayRef<double> numbers) {
  TORCH_CHECK(numbers.size() * sizeof(double) == sizeof(plan::Tuning),
              "sdpa_memeff: this build has another tuning_h100.h");
  std::memcpy(static_cast<void*>(&switches.tuning), numbers.data(), sizeof(plan::Tuning));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(sdpa_memeff, library) {
  library.def("set_tuning(float[] numbers) -> ()", &set_tuning);
  library.def("force_kernel(str name) -> ()",
              [](std::string_view name) { switches.forced = plan::Forced::parse(name); });
}

// A fake tensor may name a GPU that does not exist.
const Backend* cuda_backend(c10::DeviceIndex index) {
  static const std::vector<CudaBackend> backends = [] {
    std::vector<CudaBackend> found;
    for (c10::DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) found.emplace_back(device);
    return found;
  }();
  return index >= 0 && index < std::ssize(backends) && backends[index].has_kernels() ? &backends[index] : nullptr;
}

}  // namespace sdpa_memeff::ops
