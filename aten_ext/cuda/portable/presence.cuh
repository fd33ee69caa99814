// One thread's look at the mask and the bias of 16 keys, to spare its strip the reading of hidden ones.
#pragma once

#include "cuda/portable/query_block.cuh"

namespace sdpa_memeff::portable {

enum class Presence {
  hidden,
  below_1e30,  // A bias so low throughout counts only in a row that sees nothing else.
  below_8192,  // As fp16's finfo.min is. The scores could outweigh that, but seldom do.
  visible,     // Or not known to be otherwise.
};

// The strongest that look(element at the first key) reports for any of the block's rows.
template <class T, class C, class Look>
SDPA_DEVICE Presence presence_in_rows(const ScoreView& view, const QueryBlock<C>& block, int first_key, Look look) {
  const T* first =
      static_cast<const T*>(view.data) + view.offset(block.batch, block.first_head, block.first_query, first_key);
  const int queries = view.query_stride ? block.queries().end - block.first_query : 1;
  Presence found = Presence::hidden;
#pragma unroll 1
  for (int head = 0; head < (view.head_stride ? block.gqa.heads : 1); ++head) {
#pragma unroll 1
    for (int query = 0; query < queries && found != Presence::visible; query += 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        found = larger(found, look(first + smaller<uint32_t>(query + i, queries - 1) * view.query_stride));
      }
    }
    first += view.head_stride;
  }
  return found;
}

// A row may start anywhere, so this reads the aligned chunks that cover the keys.
SDPA_DEVICE Presence presence_in_mask(const unsigned char* keys) {
  const auto chunk = [](const unsigned char* at) {
    const uint4 words = __ldg(reinterpret_cast<const uint4*>(at - reinterpret_cast<uintptr_t>(at) % 16));
    return words.x | words.y | words.z | words.w;
  };
  return chunk(keys) | chunk(keys + kStrip - 1) ? Presence::visible : Presence::hidden;
}

template <DType kBiasType>
SDPA_DEVICE Presence presence_in_bias(const tile::Element<kBiasType>* keys) {
  using Chunk = tile::Chunk<kBiasType>;
  float least_negated = INFINITY;  // NaN is visible, and there is no maximum that lets it win.
#pragma unroll
  for (int first = 0; first < kStrip; first += Chunk::kCount) {
    const Chunk chunk = Chunk::load(keys + first);
#pragma unroll
    for (int i = 0; i < Chunk::kCount; ++i) least_negated = ptx::min_or_nan(least_negated, -chunk.values[i]);
  }
  const float highest = -least_negated;
  if (highest <= tile::kBelow1e30) return highest == -INFINITY ? Presence::hidden : Presence::below_1e30;
  return highest <= tile::kBelow8192 ? Presence::below_8192 : Presence::visible;
}

template <class C>
SDPA_DEVICE Presence presence_of(const Scoring& scoring, const QueryBlock<C>& block, int first_key) {
  const Problem& problem = scoring.problem;
  const bool aligned_mask = problem.mask.has_aligned_rows();
  const int keys_left = block.sequence.keys - first_key;
  // At either end of an unaligned row, the chunks could reach outside the mask.
  const bool inside = aligned_mask ? keys_left >= kStrip : first_key > 0 && keys_left >= 2 * kStrip;
  if (problem.mask.dtype == DType::bits) {
    const auto look = [&](const uint32_t* word) {
      return __ldg(word) >> first_key % 32 & 0xffff ? Presence::visible : Presence::hidden;
    };
    if (presence_in_rows<uint32_t>(problem.mask, block, first_key / 32, look) == Presence::hidden) {
      return Presence::hidden;
    }
  } else if (problem.mask && problem.mask.key_stride == 1 && inside) {
    const auto look = [](const unsigned char* keys) { return presence_in_mask(keys); };
    if (presence_in_rows<unsigned char>(problem.mask, block, first_key, look) == Presence::hidden) {
      return Presence::hidden;
    }
  }
  if (!scoring.aligned_bias || keys_left < kStrip) return Presence::visible;
  using Element = tile::Element<C::kType>;
  const auto look = [](const Element* keys) { return presence_in_bias<C::kType>(keys); };
  return presence_in_rows<Element>(problem.bias, block, first_key, look);
}

}  // namespace sdpa_memeff::portable
