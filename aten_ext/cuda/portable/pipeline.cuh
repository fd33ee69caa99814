// Feeds a block's products from global memory, one step ahead of them.
//
// A step waits for its operands, starts the copy of the next step's, and multiplies. Its one barrier both publishes
// what has arrived and frees the buffer that the next copy fills. So each product is preceded by its fetch_ function,
// and is handed a function that calls the following product's.
#pragma once

#include <bit>

#include "cuda/portable/config.cuh"
#include "cuda/portable/products.cuh"
#include "cuda/portable/registers.cuh"
#include "cuda/portable/thread.cuh"

namespace sdpa_memeff::portable {

// Operands come in two pairs. Of each, one has the block's own rows, and the other has a tile's columns for rows.
enum Pair { kQueryKey, kGradValue };

// Unless chunked, the block's own rows stay in shared memory, and each pair has one buffer to itself. Chunked, steps
// alternate between the buffers, and a product takes as many steps as its operands need.
template <class C>
class Pipeline {
 public:
  static constexpr int kOwnColumns = C::kColumns / C::kShares;

  SDPA_DEVICE Pipeline(bool has_rows, plan::Arithmetic arithmetic) : has_rows_(has_rows), arithmetic_(arithmetic) {}

  // A warp that has no rows only helps to copy. With `whole`, the products skip no channels.
  SDPA_DEVICE void set_work(bool has_rows, bool whole) {
    has_rows_ = has_rows;
    whole_ = whole;
  }

  // Comes before the first fetch.
  template <Pair kPair, class Own>
  SDPA_DEVICE void hold(const Own& own) const {
    if constexpr (!C::kChunked) own_tile(kPair).template copy_from<C::kThreads>(own);
  }

  template <Pair kPair, class Own, class Source>
  SDPA_DEVICE void fetch_contract(const Own& own, const Source& other, int first_channel = 0) const {
    const int buffer = buffer_of(kPair);
    if constexpr (C::kChunked) own_tile(buffer).template copy_from<C::kThreads>(own, first_channel);
    other_tile(buffer).template copy_from<C::kThreads>(other, first_channel);
  }

  // Returns this warp's share of own * transpose(other).
  template <Pair kPair, class Own, class Source, class Fetch>
  SDPA_DEVICE Strips<C, kOwnColumns> contract(const Own& own, const Source& other, Fetch fetch_next) {
    Strips<C, kOwnColumns> sums{};
    int first = 0;
    do {
      const int buffer = begin_step(kPair);
      if (C::kChunked && first + C::kWidth < other.channels) {
        fetch_contract<kPair>(own, other, first + C::kWidth);
      } else {
        fetch_next();
      }
      if (has_rows_) {
        using Share = SharedTile<C::kType, kOwnColumns, C::kWidth>;
        const Share share{buffer_data(buffer) + share_of_warp<C>(thread()) * Share::kBytes, thread()};
        with_precision<C::kType>(arithmetic_, [&]<Precision kPrecision>() {
          multiply_over_channels<kPrecision, C::kTransposed, C::kStrips>(sums.data(), own_tile(buffer),
                                                                         strip_row<C>(0, thread()), share,
                                                                         whole_ ? C::kWidth : other.channels - first);
        });
      }
      first += C::kWidth;
    } while (C::kChunked && first < other.channels);
    return sums;
  }

  template <Pair kPair, class Source>
  SDPA_DEVICE void fetch_accumulate(const Source& other) const {
    // In a backward pass, a tile that is not chunked is still there from contract().
    if constexpr (C::kChunked || C::kPass == Pass::forward) {
      slice_tile(buffer_of(kPair)).template copy_from<C::kThreads>(other);
    }
  }

  // sums += weigh() * other, where weigh() returns what as_weights() does. No barrier lies between it and the product,
  // so the compiler can mingle the two.
  template <Pair kPair, class Weigh, class Source, class Fetch>
  SDPA_DEVICE void accumulate(Strips<C, C::kSlice>& sums, Weigh weigh, const Source& other, Fetch fetch_next) {
    decltype(weigh()) weights{};
#pragma unroll
    for (int first = 0; first < C::kColumns; first += kSliceRows) {
      const int buffer = begin_step(kPair);
      if (first + kSliceRows < C::kColumns) {
        fetch_accumulate<kPair>(other.from(first + kSliceRows, 0));
      } else {
        fetch_next();
      }
      if (!has_rows_) continue;
      if (first == 0) weights = weigh();
      const int first_channel = share_of_warp<C>(thread()) * C::kSlice;
      with_precision<C::kType>(arithmetic_, [&]<Precision kPrecision>() {
        multiply_over_rows<kPrecision, C::kStrips>(sums.data(), weights.data(), first, slice_tile(buffer),
                                                   whole_ ? C::kSlice : other.channels - first_channel, first_channel);
      });
    }
  }

 private:
  static constexpr int kRowsPerBuffer = C::kBufferBytes / (C::kVariant.slice * size_of(C::kType));
  static constexpr int kSliceRows = smaller<int>(C::kColumns, std::bit_floor<unsigned>(kRowsPerBuffer));

  using OwnTile = SharedTile<C::kType, C::kRows, C::kWidth>;
  using OtherTile = SharedTile<C::kType, C::kColumns, C::kWidth>;
  using SliceTile = SharedTile<C::kType, kSliceRows, C::kVariant.slice>;

  SDPA_DEVICE static uint32_t thread() { return C::kCrowded ? fresh_thread_index() : threadIdx.x; }
  SDPA_DEVICE static unsigned char* buffer_data(int buffer) {
    return ptx::dynamic_shared_memory() + buffer * C::kBufferBytes;
  }
  SDPA_DEVICE static OwnTile own_tile(int buffer) {
    return {C::kChunked ? buffer_data(buffer) + OtherTile::kBytes : buffer_data(2) + buffer * OwnTile::kBytes,
            thread()};
  }
  SDPA_DEVICE static OtherTile other_tile(int buffer) { return {buffer_data(buffer), thread()}; }
  SDPA_DEVICE static SliceTile slice_tile(int buffer) { return {buffer_data(buffer), thread()}; }
  SDPA_DEVICE int buffer_of(Pair pair) const { return C::kChunked ? filling_ : pair; }

  // Returns the buffer that holds the step's operands.
  SDPA_DEVICE int begin_step(Pair pair) {
    ptx::wait_for_copies();
    __syncthreads();
    const int buffer = buffer_of(pair);
    filling_ ^= 1;
    return buffer;
  }

  bool has_rows_;
  bool whole_ = false;
  plan::Arithmetic arithmetic_;
  int filling_ = 0;
};

}  // namespace sdpa_memeff::portable
