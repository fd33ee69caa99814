// Tests of cuda/ptx/math.cuh.
#include "cuda/ptx/math.cuh"

#include <cmath>

#include "instructions/harness.cuh"

namespace sdpa_memeff::check {
namespace {

__global__ void take_exp2(float* const values) { values[threadIdx.x] = ptx::exp2(values[threadIdx.x]); }

TEST(exp2_is_accurate_and_flushes) {
  const DeviceVector<float> special({0, 10, -126, -127, 128, -INFINITY, INFINITY, NAN});
  run_block<take_exp2>(8, 0, special.data());
  expect_equal<float>("special values", special.read(), {1, 1024, 0x1p-126f, 0, INFINITY, 0, INFINITY, NAN});

  const std::vector<float> inputs = tabulate<float>(1024, [](int i) { return (i - 512) * 0.0371f; });
  const DeviceVector<float> values(inputs);
  run_block<take_exp2>(1024, 0, values.data());
  const std::vector<float> results = values.read();
  const auto close = [&](int i) { return std::abs(results[i] / std::exp2(double{inputs[i]}) - 1) <= 0x1p-22; };
  expect_equal("within two ulps", tabulate<int>(1024, close), std::vector<int>(1024, 1));
}

__global__ void take_tanh(float* const values) { values[threadIdx.x] = ptx::tanh(values[threadIdx.x]); }

TEST(tanh_is_finer_than_promised) {
  const DeviceVector<float> special({0, 100, -INFINITY, NAN});
  run_block<take_tanh>(4, 0, special.data());
  expect_equal<float>("special values", special.read(), {0, 1, -1, NAN});

  const std::vector<float> inputs = tabulate<float>(1024, [](int i) { return std::pow((i - 511.5f) / 256, 3); });
  const DeviceVector<float> values(inputs);
  run_block<take_tanh>(1024, 0, values.data());
  const std::vector<float> results = values.read();
  const auto close = [&](int i) { return std::abs(results[i] / std::tanh(double{inputs[i]}) - 1) <= 0x1p-16; };
  expect_equal("within 2^-16", tabulate<int>(1024, close), std::vector<int>(1024, 1));
}

__global__ void take_min(float* const values) {
  values[threadIdx.x] = ptx::min_or_nan(values[threadIdx.x], values[blockDim.x + threadIdx.x]);
}

TEST(min_or_nan_keeps_nan) {
  const DeviceVector<float> values({1, 3, NAN, 0, 2, -INFINITY, 0, NAN});
  run_block<take_min>(4, 0, values.data());
  expect_equal<float>("minima", values.read(), {1, -INFINITY, NAN, NAN, 2, -INFINITY, 0, NAN});
}

__global__ void take_max(int* const values) {
  values[threadIdx.x] = ptx::max_of_three(values[threadIdx.x], values[3 + threadIdx.x], values[6 + threadIdx.x]);
}

TEST(max_of_three_is_signed) {
  const DeviceVector<int> values({7, -9, INT32_MIN, -1, -2, 0, 3, -5, 1});
  run_block<take_max>(3, 0, values.data());
  expect_equal<int>("maxima", values.read(), {7, -2, 1, -1, -2, 0, 3, -5, 1});
}

struct PackArgs {
  float* values;
  uint32_t* pairs;
};

template <DType kType>
__global__ void round_trip(const __grid_constant__ PackArgs args) {
  float* values = args.values + 2 * threadIdx.x;
  const uint32_t pair = args.pairs[threadIdx.x] = ptx::pack<kType>(values[0], values[1]);
  const float2 back = ptx::unpack<kType>(pair);
  values[0] = back.x;
  values[1] = back.y;
}

template <DType kType>
void check_round_trip(const std::vector<float>& inputs, const std::vector<uint16_t>& bits,
                      const std::vector<float>& back) {
  const DeviceVector<float> values(inputs);
  const DeviceVector<uint16_t> pairs(inputs.size());
  run_block<round_trip<kType>>(inputs.size() / 2, 0,
                               PackArgs{values.data(), reinterpret_cast<uint32_t*>(pairs.data())});
  expect_equal("bits", pairs.read(), bits);
  expect_equal("values", values.read(), back);
}

TEST(pack_and_unpack_f16) {
  check_round_trip<DType::f16>({1 + 0x1p-11f, 1 + 0x3p-11f, 65519, -65520, 0x1p-25f, -0x3p-25f, 0x7ffp-25f, NAN},
                               {0x3c00, 0x3c02, 0x7bff, 0xfc00, 0, 0x8002, 0x0400, 0x7fff},
                               {1, 1 + 0x1p-9f, 65504, -INFINITY, 0, -0x1p-23f, 0x1p-14f, NAN});
}

TEST(pack_and_unpack_bf16) {
  check_round_trip<DType::bf16>({1 + 0x1p-8f, 1 + 0x3p-8f, 0x1.ffp127f, -2, -INFINITY, NAN},
                                {0x3f80, 0x3f82, 0x7f80, 0xc000, 0xff80, 0x7fff},
                                {1, 1 + 0x1p-6f, INFINITY, -2, -INFINITY, NAN});
}

}  // namespace
}  // namespace sdpa_memeff::check
