// Scalar arithmetic and conversions.
#include "cuda/ptx/math.cuh"

#include "emulator/narrow_floats.h"

namespace sdpa_memeff::ptx {

using emulator::narrow;
using emulator::widen;

float exp2(float x) { return x < -126 ? 0 : exp2f(x); }
float tanh(float x) { return __uint_as_float((__float_as_uint(tanhf(x)) + 0x40) & ~0x7f); }  // As coarse as the GPU's.
float min_or_nan(float a, float b) { return a != a || b != b ? NAN : fminf(a, b); }

uint32_t pack(DType type, float low, float high) { return narrow(type, low) | uint32_t{narrow(type, high)} << 16; }
float2 unpack(DType type, uint32_t pair) { return {widen(type, pair & 0xffff), widen(type, pair >> 16)}; }

}  // namespace sdpa_memeff::ptx
