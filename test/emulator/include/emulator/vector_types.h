// CUDA's vector types, with their alignment. The sanitized build checks it at every access.
#pragma once

#define SDPA_VECTOR_TYPES(name, T)                           \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };         \
  struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

SDPA_VECTOR_TYPES(float, float)
SDPA_VECTOR_TYPES(int, int)
SDPA_VECTOR_TYPES(uint, unsigned)

#undef SDPA_VECTOR_TYPES

struct dim3 {
  unsigned x, y, z;

  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
