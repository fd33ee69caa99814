// Tensor maps and bulk copies. A load poisons its destination when it is issued, and lands when nothing else can run.
// A store reads shared memory when it is issued, and writes global memory when it is waited for or the grid ends.
#include "cuda/ptx/tma.cuh"

#include <algorithm>
#include <cstdio>

#include "runtime/machine.h"

namespace sdpa_memeff::emulator {
namespace {

constexpr uint32_t kMapMark = 0x7e450a11;
constexpr uint64_t kPoisonedChunk[2] = {~uint64_t{0}, ~uint64_t{0}};

// What the emulator keeps in a CUtensorMap.
struct TensorMap {
  uint32_t mark;
  uint32_t element_bytes;
  uint32_t swizzle_width;
  uint32_t box[4];
  uintptr_t base;
  int64_t sizes[4];
  int64_t strides[4];  // In bytes.
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

const char* broken_rule(const TensorMap& map, const cuuint32_t* element_strides) {
  if (map.base % 16) return "the base address must be aligned to 16 bytes";
  for (int i = 0; i < 4; ++i) {
    if (map.sizes[i] < 1 || map.sizes[i] > int64_t{1} << 32) return "sizes must lie in [1, 2^32]";
    if (map.box[i] < 1 || map.box[i] > 256) return "box sizes must lie in [1, 256]";
    if (element_strides[i] != 1) return "the emulator models element strides of 1 only";
    if (i > 0 && (map.strides[i] % 16 || map.strides[i] >> 40)) return "strides must be multiples of 16 below 2^40";
  }
  const uint32_t row_bytes = map.box[0] * map.element_bytes;
  if (row_bytes % 16) return "a box's rows must be multiples of 16 bytes";
  if (map.swizzle_width > 16 && row_bytes > map.swizzle_width) return "a box's rows must be no wider than the swizzle";
  return nullptr;
}

// Sixteen bytes of a copy, of which the first `bytes` lie inside the tensor.
struct Piece {
  uint32_t shared;
  uint32_t bytes;
  unsigned char* global;
};
using Pieces = std::vector<Piece>;

void check_issue(const char* instruction) {
  require_capability(90, instruction);
  require_previous_kernel(instruction);
}

// For a box with no element inside the tensor, an H200 touches the map's base, and faults if nothing is mapped there.
// What lies before a tensor is a matter of luck, so the base must be in the allocation that holds the last element.
void check_empty_box(const TensorMap& map, const std::array<int64_t, 4>& corner, const char* instruction) {
  uintptr_t last = map.base + (map.sizes[0] - 1) * map.element_bytes;
  for (int axis = 1; axis < 4; ++axis) last += (map.sizes[axis] - 1) * map.strides[axis];
  if (allocation_at(reinterpret_cast<void*>(map.base)) == allocation_at(reinterpret_cast<void*>(last))) return;
  fail(
      "%s's box at {%ld, %ld, %ld, %ld} lies wholly outside a tensor of {%ld, %ld, %ld, %ld}, so the hardware touches "
      "the map's base, which is not in the tensor's allocation",
      instruction, corner[0], corner[1], corner[2], corner[3], map.sizes[0], map.sizes[1], map.sizes[2], map.sizes[3]);
}

Pieces cut_box(const CUtensorMap& encoded, std::array<int64_t, 4> corner, uint32_t shared, const char* instruction) {
  check_issue(instruction);
  TensorMap map;
  std::memcpy(&map, &encoded, sizeof map);
  if (map.mark != kMapMark) fail("%s has a tensor map that was never encoded", instruction);
  if (corner[0] * map.element_bytes % 16) fail("%s starts a box at column %ld, off 16 bytes", instruction, corner[0]);
  const uint32_t row_bytes = map.box[0] * map.element_bytes, rows = map.box[1] * map.box[2] * map.box[3];
  const uint32_t pitch = std::max(row_bytes, map.swizzle_width);
  this_block().shared.at(shared, rows * pitch, 128, instruction);
  Pieces pieces;
  pieces.reserve(rows * row_bytes / 16);
  for (uint32_t row = 0; row < rows; ++row) {
    uintptr_t global = map.base;
    bool inside = true;
    for (uint32_t axis = 1, rest = row; axis < 4; rest /= map.box[axis++]) {
      const int64_t coordinate = corner[axis] + rest % map.box[axis];
      inside &= coordinate >= 0 && coordinate < map.sizes[axis];
      global += static_cast<uintptr_t>(coordinate) * map.strides[axis];
    }
    for (uint32_t byte = 0; byte < row_bytes; byte += 16) {
      const int64_t first = corner[0] * map.element_bytes + byte, left = map.sizes[0] * map.element_bytes - first;
      const uint32_t bytes = inside && first >= 0 ? std::clamp<int64_t>(left, 0, 16) : 0;
      pieces.push_back({swizzle(shared + row * pitch + byte, map.swizzle_width), bytes,
                        reinterpret_cast<unsigned char*>(global + first)});
    }
  }
  if (std::ranges::none_of(pieces, &Piece::bytes)) check_empty_box(map, corner, instruction);
  return pieces;
}

Pieces cut_range(const void* global, uint32_t shared, uint32_t bytes, const char* instruction) {
  check_issue(instruction);
  if ((reinterpret_cast<uintptr_t>(global) | bytes) % 16) fail("%s needs multiples of 16 bytes", instruction);
  Pieces pieces;
  for (uint32_t byte = 0; byte < bytes; byte += 16) {
    pieces.push_back({shared + byte, 16, static_cast<unsigned char*>(const_cast<void*>(global)) + byte});
  }
  return pieces;
}

void land(const Piece& piece) {
  unsigned char* to = this_block().shared.at(piece.shared, 16, 16, "a bulk load");
  if (std::memcmp(to, &kPoisonedChunk, 16)) {
    fail("shared offset %u was written while a bulk load to it was in flight", piece.shared - SharedMemory::kBase);
  }
  std::memset(to, 0, 16);
  if (piece.bytes) copy_global(to, piece.global, piece.bytes);
}

void start_load(Pieces pieces, const ptx::MBarrier& done) {
  Block& block = this_block();
  const uint32_t barrier = ptx::shared_address(&done), bytes = 16 * pieces.size();
  if (!block.mbarriers.contains(barrier)) fail("a bulk load counts on an uninitialised mbarrier");
  for (const Piece& piece : pieces) {
    std::memset(block.shared.at(piece.shared, 16, 16, "a bulk load"), kPoison, 16);
    block.order.check_async_write(this_warp(), piece.shared - SharedMemory::kBase, "a bulk load");
  }
  block.loads.push_back({barrier, bytes, [pieces = std::move(pieces)] { std::ranges::for_each(pieces, land); }});
}

void start_store(Pieces pieces, void (*write)(const Piece&, const Chunk&)) {
  std::erase_if(pieces, [](const Piece& piece) { return piece.bytes == 0; });
  std::vector<uint32_t> addresses;
  for (const Piece& piece : pieces) addresses.push_back(piece.shared);
  const auto write_all = [write, pieces = std::move(pieces)](const std::vector<Chunk>& chunks) {
    for (size_t i = 0; i < pieces.size(); ++i) write(pieces[i], chunks[i]);
  };
  const Snapshot source = this_block().shared.read_async(std::move(addresses), "a bulk store");
  this_thread().unread_stores.add(source);
  this_thread().unwritten_stores.add({source, write_all});
}

// The hardware writes whole pieces, even where a row ends inside one.
void overwrite(const Piece& piece, const Chunk& chunk) { copy_global(piece.global, &chunk, sizeof chunk); }

void add_floats(const Piece& piece, const Chunk& chunk) {
  float sums[4], terms[4];
  std::memcpy(sums, piece.global, piece.bytes);
  std::memcpy(terms, &chunk, sizeof terms);
  for (uint32_t i = 0; i < piece.bytes / 4; ++i) sums[i] += terms[i];
  copy_global(piece.global, sums, piece.bytes);
}

}  // namespace

void finish_bulk_stores(Thread& thread, std::vector<BulkStore>& unwritten) {
  if (!thread.unread_stores.entries.empty()) {
    fail("the block ended while a bulk store of thread %d was reading its shared memory", thread.index);
  }
  for (auto& entry : thread.unwritten_stores.entries) unwritten.push_back(std::move(entry.operation));
}

}  // namespace sdpa_memeff::emulator

using namespace sdpa_memeff::emulator;

CUresult cuTensorMapEncodeTiled(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank, void* base,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* element_strides, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  const auto refuse = [](const char* rule) {
    std::fprintf(stderr, "cuTensorMapEncodeTiled: %s\n", rule);
    return CUDA_ERROR_INVALID_VALUE;
  };
  if (rank != 4) return refuse("the emulator models four dimensions only");
  if (reinterpret_cast<uintptr_t>(encoded) % 64) return refuse("the map must be aligned to 64 bytes");
  TensorMap map{.mark = kMapMark, .swizzle_width = 16u << swizzle, .base = reinterpret_cast<uintptr_t>(base)};
  map.element_bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : type < CU_TENSOR_MAP_DATA_TYPE_UINT32 ? 2 : 4;
  std::copy_n(sizes, 4, map.sizes);
  std::copy_n(strides, 3, map.strides + 1);
  std::copy_n(box, 4, map.box);
  if (const char* rule = broken_rule(map, element_strides)) return refuse(rule);
  std::memcpy(encoded, &map, sizeof map);
  return CUDA_SUCCESS;
}

namespace sdpa_memeff::ptx {

void tma_load(uint32_t to, const CUtensorMap& map, int x, int y, int z, int w, MBarrier& done) {
  start_load(cut_box(map, {x, y, z, w}, to, "tma_load"), done);
}

void tma_store(const CUtensorMap& map, int x, int y, int z, int w, uint32_t from) {
  if ((x | y | z | w) < 0) fail("tma_store cannot start at a negative coordinate");
  start_store(cut_box(map, {x, y, z, w}, from, "tma_store"), overwrite);
}

void bulk_load(uint32_t to, const void* from, uint32_t bytes, MBarrier& done) {
  start_load(cut_range(from, to, bytes, "bulk_load"), done);
}

void bulk_reduce_add(float* to, uint32_t from, uint32_t bytes) {
  start_store(cut_range(to, from, bytes, "bulk_reduce_add"), add_floats);
}

void bulk_commit() {
  ++this_thread().unread_stores.committed;
  ++this_thread().unwritten_stores.committed;
}

void bulk_wait_read(int pending) {
  this_thread().unread_stores.retire(
      pending, [](const Snapshot& source) { this_block().shared.check_unchanged(source, "bulk store"); });
}

void bulk_wait(int pending) {
  bulk_wait_read(pending);
  this_thread().unwritten_stores.retire(pending, [](const BulkStore& store) { store.write(store.source.chunks); });
}

}  // namespace sdpa_memeff::ptx
