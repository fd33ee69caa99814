// The forward kernel for few rows: decoding, short sequences and small calls.
//
// A block owns one strip of 16 rows. Its warps take turns at the keys, 16 at a time, and each fetches its own, so they
// meet only at the start and at the end. The mask is read here too, so unless the keys are split among blocks, the call
// is a single launch. Such calls are over so soon that the length of the code counts: few loops are unrolled.
#include "core/divisor.h"
#include "cuda/passes/merge.cuh"
#include "cuda/portable/direct_scores.cuh"
#include "cuda/portable/forward_epilogue.cuh"
#include "cuda/portable/presence.cuh"
#include "cuda/portable/products.cuh"
#include "cuda/portable/strip_config.cuh"

namespace sdpa_memeff::portable {
namespace {

template <class C>
class DecodeWarp {
  using Scores = tile::Accumulator<kStrip>;

 public:
  SDPA_DEVICE DecodeWarp(const ForwardArgs& args, const QueryBlock<C>& block, int split, int splits)
      : args_(args), problem_(args.scoring.problem), block_(block), split_(split), splits_(splits) {}

  SDPA_DEVICE void run() {
    if (warp() == 0) queries().template copy_from<32>(block_.own_rows(problem_.query, problem_.head_dim));
    ptx::end_copy_group();
    out_.clear();
#pragma unroll 1
    for (Presence wanted = Presence::visible; wanted != Presence::hidden;) {
      const bool met_low = sweep(wanted);
      share_results();
      const bool any_low = __syncthreads_or(met_low);
      if (wanted == Presence::visible && any_low) {
        wanted = Presence::below_8192;
      } else {
        wanted = wanted != Presence::below_1e30 && needs_keys_below_1e30() ? Presence::below_1e30 : Presence::hidden;
      }
    }
    if (warps() > 1) return join_results();
    const RowTotal totals[2] = {softmax_.total(0, 1.f), softmax_.total(1, 1.f)};
    splits_ > 1 ? store_partial(args_, split_, block_, out_, totals, 0) : store_output(args_, block_, out_, totals, 0);
  }

 private:
  SDPA_DEVICE static int warp() { return threadIdx.x / 32; }
  SDPA_DEVICE static int warps() { return blockDim.x / 32; }
  SDPA_DEVICE static typename C::Tile queries() { return C::tile(0); }
  SDPA_DEVICE static typename C::Tile keys() { return C::tile(1 + 2 * warp()); }
  SDPA_DEVICE static typename C::Tile values() { return C::tile(2 + 2 * warp()); }

  SDPA_DEVICE static RowTotal& total_of(int warp, int row) {
    return reinterpret_cast<RowTotal*>(C::buffer(1 + 2 * warps()))[warp * kStrip + row];
  }

  // A warp's sums take the place of its keys and values. Four successive rows start in different banks.
  SDPA_DEVICE static float* sums_of(int warp, int row, int channel) {
    return reinterpret_cast<float*>(C::buffer(1 + 2 * warp)) + row * C::kWidth + (channel ^ row % 4 * 8);
  }

  SDPA_DEVICE static void wait_for_operand() {
    ptx::wait_for_earlier_groups();
    __syncwarp();
  }

  template <class Function>
  SDPA_DEVICE void multiply(Function function) const {
    wait_for_operand();
    with_precision<C::kType>(args_.scoring.arithmetic, function);
    __syncwarp();
  }

  // Over this warp's share of the keys that have such a presence. As soon as a product has read a step's K or V, the
  // next step's is sent for. The first round only sends. Returns whether this thread came across keys below -8192.
  SDPA_DEVICE bool sweep(Presence wanted) {
    const bool values_on_demand = wanted == Presence::below_8192;
    bool met_low = false;
    DirectScores<C::kType, kStrip> direct(problem_, block_.strip());
    const Range steps = problem_.ranges ? tiles_of(direct.keys_seen(), kStrip) : block_.key_tiles();
    const int stride = splits_ * warps();
    // A look at the mask takes as long as a step, so it cannot pay where a warp has only one.
    const bool looks_first = steps.end - steps.begin > stride;
    Walk walk(steps.begin + warp() * splits_ + split_, steps.end, stride, [&](int step) {
      if (problem_.pages) prefetch_page(step);
      const Presence presence = looks_first ? presence_of(args_.scoring, block_, step * kStrip) : Presence::visible;
      met_low |= presence == Presence::below_8192;
      return Look{presence == wanted ? tile::TileState::partial : tile::TileState::empty};
    });
    const auto key_rows = block_.cached_rows(problem_, problem_.key, 0, problem_.head_dim);
    const auto value_rows = block_.cached_rows(problem_, problem_.value, 0, problem_.value_dim);

    int step = -1;
#pragma unroll 1
    do {
      const int next = walk.next().index;
      Scores scores;
      if (step >= 0) {
        scores.clear();
        multiply([&]<Precision kPrecision>() {
          multiply_over_channels<kPrecision, false>(&scores, queries(), 0, keys(), problem_.head_dim);
        });
      }
      if (next >= 0) keys().template copy_from<32>(key_rows.from(next * kStrip, 0));
      ptx::end_copy_group();

      if (step >= 0) direct.finish(scores, step * kStrip, [&] { return block_.strip(); });
      // Hidden keys may be unwritten slots of a cache, whose NaN would survive a weight of 0.
      if (step >= 0 && any_differs(scores, -INFINITY)) {
        softmax_.step(scores, 1.f);
        softmax_.rescale(out_);
        block_.drop(scores, problem_, step);
        const bool counts = !values_on_demand || any_differs(scores, 0.f);
        if (values_on_demand && counts) {
          values().template copy_from<32>(value_rows.from(step * kStrip, 0));
          ptx::wait_for_copies();
        }
        if (counts) {
          multiply([&]<Precision kPrecision>() {
            const auto weights = as_weights<C::kType>(scores);
            multiply_over_rows<kPrecision>(&out_, &weights, 0, values(), problem_.value_dim);
          });
        }
      } else if (step >= 0) {
        wait_for_operand();  // Or the unused values could land on what follows them.
      }
      if (next >= 0) {
        if (!values_on_demand) values().template copy_from<32>(value_rows.from(next * kStrip, 0));
        direct.load(next * kStrip);
      }
      ptx::end_copy_group();

      if (step < 0) {
        ptx::wait_for_earlier_groups();
        __syncthreads();  // Q has arrived, and the totals of an earlier sweep have been read.
      }
      step = next;
    } while (step >= 0);
    return met_low;
  }

  SDPA_DEVICE void prefetch_page(int step) const {
    const Pages& pages = problem_.pages;
    ptx::prefetch(pages.table + block_.batch * pages.batch_stride + pages.size.quotient(step * kStrip));
  }

  SDPA_DEVICE static bool any_differs(const Scores& strip, float from) {
    bool differs = false;
#pragma unroll
    for (int i = 0; i < strip.kCount; ++i) differs |= strip[i] != from;
    return __any_sync(tile::kAllLanes, differs);
  }

  SDPA_DEVICE void share_results() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = block_.own_row(half);
      const RowTotal total = softmax_.total(half, 1.f);
      if (tile::lane_column() == 0) total_of(warp(), row) = total;
      if (warps() == 1 || !block_.has(row)) continue;
#pragma unroll
      for (int i = 2 * half; i < out_.kCount; i += 4) {
        *reinterpret_cast<float2*>(sums_of(warp(), row, tile::lane_column() + tile::column_of(i))) =
            make_float2(out_[i], out_[i + 1]);
      }
    }
  }

  // Beside any score above half of -1e30, such a key has a weight of exactly 0.
  SDPA_DEVICE bool needs_keys_below_1e30() const {
    return args_.scoring.aligned_bias &&
           __any_sync(tile::kAllLanes, highest_of_row(threadIdx.x % kStrip) <= tile::kBelow1e30 / 2);
  }

  SDPA_DEVICE static float highest_of_row(int row) {
    float highest = -INFINITY;
#pragma unroll
    for (int other = 0; other < C::kVariant.warps; ++other) {
      if (other < warps()) highest = fmaxf(highest, total_of(other, row).max);
    }
    return highest;
  }

  // A thread takes 16 bytes of the output.
  SDPA_DEVICE void join_results() const {
    using Chunk = tile::Chunk<C::kType>;
    constexpr int kChunks = C::kWidth / Chunk::kCount;
#pragma unroll 1
    for (int index = threadIdx.x; index < kStrip * kChunks; index += blockDim.x) {
      const int row = index / kChunks, channel = index % kChunks * Chunk::kCount;
      if (!block_.has(row) || channel >= problem_.value_dim) continue;
      RowTotal total{highest_of_row(row), 0.f};
      Chunk sums{};
#pragma unroll 2
      for (int other = 0; other < warps(); ++other) {
        const float share = tile::share_of(total_of(other, row), total);
        total.sum = fmaf(total_of(other, row).sum, share, total.sum);
        sums.add(sums_of(other, row, channel), share);
      }
      store_chunk(sums, total, row, channel);
    }
  }

  SDPA_DEVICE void store_chunk(tile::Chunk<C::kType>& sums, const RowTotal& total, int row, int channel) const {
    if (splits_ > 1) {
      const int64_t part = part_index(args_, split_, block_, row);
      sums.store_as_floats(args_.partial.outputs + part * problem_.value_dim + channel);
      if (channel == 0) args_.partial.totals[part] = total;
      return;
    }
    const int query = block_.query(row);
    const RowResult result = finish_row(total, problem_, block_.batch, block_.head(row));
    sums.scale(result.factor);
    sums.store(
        args_.out.row<tile::Element<C::kType>>(block_.batch, block_.head(row), block_.sequence.query_start + query) +
        channel);
    if (channel == 0 && args_.logsumexp) {
      stat_of(args_.logsumexp, block_, row) = result.logsumexp(args_.empty_logsumexp);
    }
  }

  const ForwardArgs& args_;
  const Problem& problem_;
  const QueryBlock<C>& block_;
  const int split_;
  const int splits_;
  tile::OnlineSoftmax<C::kType> softmax_;
  tile::Accumulator<C::kWidth> out_;
};

// Listed splits finish at all times. So the last of each sequence merges them, mostly while others are still at work.
template <class C>
SDPA_DEVICE void merge_if_last(const ForwardArgs& args, const QueryBlock<C>& block, int splits) {
  int* ticket = args.scoring.work.tickets + int64_t{block.batch} * args.scoring.problem.heads + block.first_head;
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && ptx::take_ticket(ticket) == splits - 1)) return;
#pragma unroll 1
  for (int row = fresh_thread_index() / 32; row < kStrip; row += blockDim.x / 32) {
    if (!block.has(row)) continue;
    const int head = block.head(row), query = block.query(row);
    passes::merge_row<C::kType>(
        args.partial, args.scoring.problem, {block.batch, head, query, args.partial.splits_of(block.batch)},
        args.out.row<tile::Element<C::kType>>(block.batch, head, block.sequence.query_start + query),
        args.logsumexp ? &stat_of(args.logsumexp, block, row) : nullptr, args.empty_logsumexp);
  }
}

// Less what the kernel was compiled without. One that takes a list has it all, and no registers for this copy.
template <class C>
SDPA_DEVICE decltype(auto) as_seen_by(const ForwardArgs& args) {
  if constexpr (C::kTakesList) {
    return args;
  } else {
    ForwardArgs common = args;
    common.scoring.problem = plan::narrowed<C::kFeatures, C::kType>(args.scoring.problem);
    common.scoring.work = {};
    if (!(C::kFeatures & plan::feature::bias)) common.scoring.aligned_bias = false;
    return common;
  }
}

struct DecodeArgs {
  ForwardArgs forward;
  int group;
  Divisor splits, tiles, strips_of_group, key_heads;  // The digits of a block's number.
};

template <class C>
__global__ void __launch_bounds__(C::kMostThreads, C::kBlocks) decode_kernel(const __grid_constant__ DecodeArgs args) {
  passes::begin_pass();
  const ForwardArgs& forward = as_seen_by<C>(args.forward);
  int rest = blockIdx.x;
  const int split = args.splits.take(rest), tile = args.tiles.take(rest);
  const int in_group = args.strips_of_group.take(rest) * forward.gqa.heads, key_head = args.key_heads.take(rest);
  passes::Work work{rest, tile, split, args.splits};
  if (const passes::WorkList& list = forward.scoring.work) {
    work = list.entries[rest];
    if (rest >= *list.count) return;
  }
  QueryBlock<C> block(forward.scoring.problem, work.batch, key_head * args.group + in_group, tile, 0,
                      {smaller(forward.gqa.heads, args.group - in_group), forward.gqa.shift});
  block.key_head = key_head;  // Which spares two divisions.
  if (forward.logsumexp && tile == 0) pad_logsumexp(forward, block);
  if (!block.has(0)) return;
  DecodeWarp<C>(forward, block, work.split, work.splits).run();
  if (forward.scoring.work.tickets && work.splits > 1) merge_if_last(forward, block, work.splits);
}

}  // namespace

void launch(const plan::Decode& plan, const ForwardArgs& forward, const cuda::Context& context) {
  const Problem& problem = forward.scoring.problem;
  const DecodeArgs args{.forward = forward,
                        .group = problem.group(),
                        .splits = Divisor(plan.grid.splits),
                        .tiles = Divisor(plan.grid.tiles),
                        .strips_of_group = Divisor(plan.grid.heads / problem.key_heads),
                        .key_heads = Divisor(problem.key_heads)};
  with_strip_config<plan::kDecodeVariants>(plan.index, plan.common, problem.dtype, [&]<class C>() {
    cuda::launch_early<decode_kernel<C>>({plan.grid.blocks(), 32 * plan.warps, C::kVariant.decode_bytes(plan.warps)},
                                         args, context);
  });
}

}  // namespace sdpa_memeff::portable
