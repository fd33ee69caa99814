// What a pass over a mask, a bias or ranges found out about each tile of scores.
#pragma once

#include "core/visibility.h"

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

// Of KeyRanges, in linear memory. A kernel applies the ranges themselves to a partial tile.
struct RangeSummary {
  // The tiles of keys from the first to the last that any of a tile's queries sees, and those that all see whole.
  struct alignas(16) Reach {
    Range any;
    Range all;
  };

  Reach* of_queries = nullptr;  // [batch, query tile]
  Range* of_keys = nullptr;     // [batch, key tile], for a transposed shape: the query tiles whose `any` has it.
  int query_stride = 0;         // From one sample to the next.
  int key_stride = 0;

  SDPA_HOST_DEVICE Reach& reach(int batch, int query_tile) const {
    return of_queries[int64_t{batch} * query_stride + query_tile];
  }
  SDPA_HOST_DEVICE Range& visitors(int batch, int key_tile) const {
    return of_keys[int64_t{batch} * key_stride + key_tile];
  }

  // These two narrow a range of tiles.
  SDPA_HOST_DEVICE Range key_tiles(Range tiles, int batch, int query_tile) const {
    return of_queries && !tiles.is_empty() ? tiles & reach(batch, query_tile).any : tiles;
  }
  SDPA_HOST_DEVICE Range query_tiles(Range tiles, int batch, int key_tile) const {
    return of_keys && !tiles.is_empty() ? tiles & visitors(batch, key_tile) : tiles;
  }

  SDPA_HOST_DEVICE TileState state(int batch, int query_tile, int key_tile) const {
    if (!of_queries) return TileState::full;
    const auto [any, all] = reach(batch, query_tile);
    return all.contains(key_tile) ? TileState::full : any.contains(key_tile) ? TileState::partial : TileState::empty;
  }
  SDPA_HOST_DEVICE explicit operator bool() const { return of_queries != nullptr; }
};

// All of a call's. A fused dQ is sound only if those who count a tile's visitors skip what the visitors do, so both ask
// here.
struct Summaries {
  TileSummary mask;
  TileSummary bias;
  RangeSummary ranges;

  struct States {
    TileState mask;
    TileState bias;
    TileState ranges;

    SDPA_HOST_DEVICE bool skipped() const {
      return mask == TileState::empty || bias == TileState::empty || ranges == TileState::empty;
    }
  };

  SDPA_HOST_DEVICE States states(int batch, int head, int query_tile, int key_tile) const {
    return {mask.state(batch, head, query_tile, key_tile), bias.state(batch, head, query_tile, key_tile),
            ranges.state(batch, query_tile, key_tile)};
  }
  // A tile of queries visits no others.
  SDPA_HOST_DEVICE Range key_tiles(const Sequence& sequence, int batch, int query_tile, TileShape shape) const {
    return ranges.key_tiles(sequence.key_tiles_seen_by(query_tile, shape.queries, shape.keys), batch, query_tile);
  }
  SDPA_HOST_DEVICE explicit operator bool() const { return mask || bias || ranges; }
};

}  // namespace sdpa_memeff::tile
