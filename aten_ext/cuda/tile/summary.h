// What a pass over a mask or a bias found out about each tile of scores.
#pragma once

#include "core/host_device.h"

namespace sdpa_memeff::tile {

inline constexpr float kBelow1e30 = -1e30f;
inline constexpr float kBelow8192 = -8192.f;

enum class TileState : uint8_t {
  empty,       // Hides all its keys: skip the tile.
  full,        // All true, or a bias of zeros: nothing to apply.
  partial,     // Apply the tile's bits, or load its bias.
  below_1e30,  // A bias near finfo.min throughout. The summary settles this as empty or partial.
  below_8192,  // One near -1e4 or below throughout. If a kernel still finds this, the tile counts as empty.
};

// Tile sizes are multiples of 16, with at most 192 queries and 128 keys; transposed, at most 128 of each.
struct TileShape {
  int queries;
  int keys;
  bool transposed = false;  // The kernel's accumulators have keys for rows.

  SDPA_HOST_DEVICE constexpr int words() const { return (transposed ? keys : queries) * 4; }
  bool operator==(const TileShape&) const = default;
};

struct TileSummary {
  TileState* states = nullptr;
  // Of a mask, TileShape::words() for each tile, set in partial ones; see ScoreBits. Of a bias, the summary's own
  // notes.
  uint32_t* bits = nullptr;
  int64_t batch_stride = 0;  // In tiles; 0 where the mask is broadcast.
  int64_t head_stride = 0;
  int query_stride = 0;
  int key_stride = 0;

  SDPA_HOST_DEVICE int64_t index(int batch, int head, int query_tile, int key_tile) const {
    return batch * batch_stride + head * head_stride + int64_t{query_tile} * query_stride + key_tile * key_stride;
  }
  // Empty, full or partial. Without a summary, every tile may have something to apply.
  SDPA_HOST_DEVICE TileState state(int batch, int head, int query_tile, int key_tile) const {
    if (!states) return TileState::partial;
    const TileState stored = states[index(batch, head, query_tile, key_tile)];
    return stored == TileState::below_8192 ? TileState::empty : stored;
  }
  SDPA_HOST_DEVICE explicit operator bool() const { return states != nullptr; }
};

// Of a call's mask and its bias. A fused dQ is sound only if those who count a tile's visitors skip what the visitors
// do, so both ask here.
struct Summaries {
  TileSummary mask;
  TileSummary bias;

  struct States {
    TileState mask;
    TileState bias;

    SDPA_HOST_DEVICE bool skipped() const { return mask == TileState::empty || bias == TileState::empty; }
  };

  SDPA_HOST_DEVICE States states(int batch, int head, int query_tile, int key_tile) const {
    return {mask.state(batch, head, query_tile, key_tile), bias.state(batch, head, query_tile, key_tile)};
  }
  SDPA_HOST_DEVICE explicit operator bool() const { return mask || bias; }
};

}  // namespace sdpa_memeff::tile
