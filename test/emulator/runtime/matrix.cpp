// ldmatrix and stmatrix.
#include "cuda/ptx/matrix.cuh"

#include "runtime/machine.h"

namespace sdpa_memeff::ptx {

using namespace emulator;

namespace {

struct MatrixLane {
  uint32_t address;
  const void* site;
  uint16_t halves[4][2];
};

template <Access kAccess, bool kTransposed>
void move_matrices(void* const (&operands)[32]) {
  const char* name = kAccess == Access::load ? "ldmatrix" : "stmatrix";
  uint16_t* rows[32];
  for (int lane = 0; lane < 32; ++lane) {
    if (!operands[lane]) fail("%s needs the whole warp", name);
    const MatrixLane& operand = *static_cast<MatrixLane*>(operands[lane]);
    rows[lane] = reinterpret_cast<uint16_t*>(this_block().shared.at(operand.address, 16, 16, name));
    note_shared_access(kAccess, rows[lane], 16, operand.site);
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      for (int half = 0; half < 2; ++half) {
        const int row = lane / 4, column = lane % 4 * 2 + half;
        uint16_t& in_memory = kTransposed ? rows[8 * matrix + column][row] : rows[8 * matrix + row][column];
        uint16_t& in_register = static_cast<MatrixLane*>(operands[lane])->halves[matrix][half];
        kAccess == Access::load ? in_register = in_memory : in_memory = in_register;
      }
    }
  }
}

template <bool kTransposed>
[[gnu::always_inline]] inline void load(uint32_t (&to)[4], uint32_t address) {
  MatrixLane lane{.address = address, .site = __builtin_return_address(0)};
  run_collective(~0u, move_matrices<Access::load, kTransposed>, &lane);
  std::memcpy(to, lane.halves, sizeof to);
}

template <bool kTransposed>
[[gnu::always_inline]] inline void store(uint32_t address, const uint32_t (&from)[4]) {
  require_capability(90, "stmatrix");
  MatrixLane lane{.address = address, .site = __builtin_return_address(0)};
  std::memcpy(lane.halves, from, sizeof from);
  run_collective(~0u, move_matrices<Access::store, kTransposed>, &lane);
}

}  // namespace

void load_matrices(uint32_t (&to)[4], uint32_t address) { load<false>(to, address); }
void load_matrices_transposed(uint32_t (&to)[4], uint32_t address) { load<true>(to, address); }
void store_matrices(uint32_t address, const uint32_t (&from)[4]) { store<false>(address, from); }
void store_matrices_transposed(uint32_t address, const uint32_t (&from)[4]) { store<true>(address, from); }

}  // namespace sdpa_memeff::ptx
