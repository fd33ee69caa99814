#include "cuda/hopper/tensor_map.h"

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace sdpa_memeff::hopper {
namespace {

using Encode = decltype(&cuTensorMapEncodeTiled);

// Found at run time, so that the library loads on a machine without a driver.
Encode find_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, &found);
  if (!function) throw std::runtime_error("sdpa_memeff: the CUDA driver has no cuTensorMapEncodeTiled; update it");
  return reinterpret_cast<Encode>(function);
}

}  // namespace

TensorMap make_tensor_map(const RowView& view, const Extent& extent, Box box) {
  static const Encode encode = find_encoder();
  constexpr int64_t kElementBytes = 2;
  const bool packed = extent.packed_rows != 0;
  const int longest = packed ? extent.rows : 0;

  const auto size = [](int64_t count, int64_t stride) { return static_cast<cuuint64_t>(stride ? count : 1); };
  const auto bytes = [](int64_t stride) { return static_cast<cuuint64_t>(stride ? stride * kElementBytes : 16); };
  const int64_t row_stride = view.row_stride ? view.row_stride : 8;
  const int64_t batch_stride = packed ? row_stride : view.batch_stride;
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(extent.columns), static_cast<cuuint64_t>(extent.rows),
                              size(int64_t{extent.heads} * extent.pieces, view.head_stride),
                              size(packed ? extent.packed_rows + 1 : extent.batch, batch_stride)};
  const cuuint64_t strides[] = {bytes(row_stride), bytes(view.head_stride), bytes(batch_stride)};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const uintptr_t base = reinterpret_cast<uintptr_t>(view.data) - longest * row_stride * kElementBytes;

  const auto describe = [&](CUtensorMap& map, cuuint32_t box_columns) {
    const cuuint32_t box_sizes[] = {box_columns, static_cast<cuuint32_t>(box.rows), static_cast<cuuint32_t>(box.heads),
                                    1};
    const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, reinterpret_cast<void*>(base), sizes,
                                   strides, box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) {
      throw std::runtime_error("sdpa_memeff: TMA cannot describe a tensor with these sizes and strides (driver error " +
                               std::to_string(status) + ")");
    }
  };
  constexpr int kEndless = 1 << 30;
  // A box that lies wholly outside the tensor makes the hardware touch `base`. A packed tensor's is not its own memory.
  TensorMap result{.columns = box.trimmed || packed ? round_up(extent.columns, 8) : kEndless,
                   .trimmed = box.trimmed,
                   .head_step = view.head_stride != 0 && extent.heads > 1,
                   .batch_step = view.batch_stride != 0,
                   .piece_heads = extent.heads,
                   .longest = longest};
  CUtensorMap map, tail{};  // Apart from the result, whose alignment GCC 12 does not keep in a temporary.
  describe(map, smaller(result.width_from(0), kBoxColumns));
  if (result.has_tail()) describe(tail, result.columns % kBoxColumns);
  result.map = map;
  result.tail = tail;
  return result;
}

}  // namespace sdpa_memeff::hopper
