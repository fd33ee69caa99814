#include "cuda/passes/pass.cuh"
#include "cuda/passes/pieces.h"

namespace sdpa_memeff::passes {
namespace {

using tile::kBf16x3;
using tile::kFp16x2;

// A tensor and the place for its pieces. Piece p of head h is head p * heads + h there. A broadcast axis is cut once,
// and has size 1.
struct Cut {
  static constexpr int kChannelStep = 8;  // Rows of pieces are padded with zeros to a multiple of this.

  RowTensor from;
  RowView to;
};

// The channels of a row that make one 16-byte store for each piece.
struct Octet {
  static constexpr int kCount = Cut::kChannelStep;

  struct Place {
    int64_t batch;
    int head;
    int row;
    int channel;
  };

  float values[kCount];

  // Zeros past the end of the tensor's rows or channels.
  SDPA_DEVICE static Octet load(const RowTensor& from, const Place& at) {
    using Chunk = tile::Chunk<DType::f32>;
    Octet octet;
#pragma unroll
    for (int first = 0; first < kCount; first += Chunk::kCount) {
      const int channel = at.channel + first;
      const bool exists = at.row < from.rows && channel < from.channels;
      const Chunk chunk = exists ? Chunk::load(from.view.row<float>(at.batch, at.head, at.row) + channel) : Chunk{};
#pragma unroll
      for (int i = 0; i < Chunk::kCount; ++i) octet.values[first + i] = chunk.values[i];
    }
    return octet;
  }

  template <int kPieces>
  SDPA_DEVICE void store_pieces(const Cut& cut, const Place& at) const {
    float rest[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) rest[i] = values[i] * (kPieces == tile::kFp16x2 ? tile::kFp16InputScale : 1);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      uint32_t pairs[kCount / 2];
#pragma unroll
      for (int i = 0; i < kCount; i += 2) pairs[i / 2] = tile::take_piece<DType::f32, kPieces>(rest[i], rest[i + 1]);
      uint16_t* to = cut.to.row<uint16_t>(at.batch, int64_t{piece} * cut.from.heads + at.head, at.row) + at.channel;
      *reinterpret_cast<uint4*>(to) = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
  }
};

constexpr int kMostTensors = 4;
constexpr int kPatch = Octet::kCount;  // A thread takes so many channels of so many rows.

// The sizes of number for which fp16x2 pieces are as good as fp32.
struct Window {
  float ceiling;  // For every number.
  float floor;    // For the largest of each row and of each channel in a patch, unless that is 0.
};

struct Job : Cut {  // Without `to`, the tensor is only inspected.
  Window window;
};

struct SplitArgs {
  Job jobs[kMostTensors];
  int count = 0;
  int64_t first_block[kMostTensors + 1];
  bool* misfits;  // For each block of the fp16x2 split, padded to 16 with false: a number was outside its window.
  int* pieces;

  SDPA_HOST_DEVICE int64_t blocks() const { return first_block[count]; }
};

// Its rows are spread over the whole sequence, so that a run of equal tokens cannot make a channel look small.
class Patch {
 public:
  SDPA_DEVICE Patch(const SplitArgs& args, int64_t block) {
    int index = 0;
    while (block >= args.first_block[index + 1]) ++index;
    job_ = &args.jobs[index];
    const RowTensor& from = job_->from;
    row_step_ = ceil_div(from.rows, kPatch);
    Digits digits = digits_of((block - args.first_block[index]) * kThreads + threadIdx.x);
    channel_ = kPatch * digits.take(ceil_div(from.channels, kPatch));
    first_row_ = digits.take(row_step_);
    head_ = digits.take(from.heads);
    batch_ = digits.rest;
    if (batch_ >= from.batch) first_row_ = from.rows;

#pragma unroll
    for (int n = 0; n < kPatch; ++n) rows_[n] = Octet::load(from, place(n));
  }

  // A NaN counts for nothing, since it stays one in either kind of piece.
  SDPA_DEVICE bool fits() const {
    const Window& window = job_->window;
    const auto allowed = [&](float size) { return size == 0.f || (size >= window.floor && size <= window.ceiling); };
    bool fits = true;
#pragma unroll
    for (int n = 0; n < kPatch; ++n) {
      float of_row = 0.f, of_channel = 0.f;
#pragma unroll
      for (int i = 0; i < kPatch; ++i) {
        of_row = fmaxf(of_row, fabsf(rows_[n].values[i]));
        of_channel = fmaxf(of_channel, fabsf(rows_[i].values[n]));
      }
      fits &= allowed(of_row) & allowed(of_channel);
    }
    return fits;
  }

  template <int kPieces>
  SDPA_DEVICE void store() const {
    if (!job_->to) return;
#pragma unroll
    for (int n = 0; n < kPatch; ++n) {
      if (place(n).row >= job_->from.rows) break;
      rows_[n].store_pieces<kPieces>(*job_, place(n));
    }
  }

 private:
  SDPA_DEVICE Octet::Place place(int n) const { return {batch_, head_, first_row_ + n * row_step_, channel_}; }

  const Job* job_;
  int64_t batch_;
  int head_, first_row_, row_step_, channel_;
  Octet rows_[kPatch];
};

__global__ void __launch_bounds__(kThreads) split_fp16x2_kernel(const __grid_constant__ SplitArgs args) {
  begin_pass();
  const Patch patch(args, blockIdx.x);
  patch.store<kFp16x2>();
  const bool misfit = __syncthreads_or(!patch.fits());
  if (threadIdx.x == 0) args.misfits[blockIdx.x] = misfit;
  if (blockIdx.x == 0 && threadIdx.x < 16) args.misfits[args.blocks() + threadIdx.x] = false;
}

SDPA_DEVICE bool any_misfit(const SplitArgs& args) {
  uint32_t found = 0;
  for (int64_t chunk = threadIdx.x; 16 * chunk < args.blocks(); chunk += kThreads) {
    const uint4 flags = reinterpret_cast<const uint4*>(args.misfits)[chunk];
    found |= flags.x | flags.y | flags.z | flags.w;
  }
  return __syncthreads_or(found != 0);
}

// After a fp16x2 split, this usually ends at once.
__global__ void __launch_bounds__(kThreads) split_bf16x3_kernel(const __grid_constant__ SplitArgs args) {
  begin_pass();
  if (args.misfits) {
    const bool needed = any_misfit(args);
    if (thread_in_grid() == 0) *args.pieces = needed ? kBf16x3 : kFp16x2;
    if (!needed) return;
  }
  for (int64_t block = blockIdx.x; block < args.blocks(); block += gridDim.x) Patch(args, block).store<kBf16x3>();
}

RowTensor without_broadcast(RowTensor tensor) {
  if (!tensor.view.batch_stride) tensor.batch = 1;
  if (!tensor.view.head_stride) tensor.heads = 1;
  return tensor;
}

// Replaces a tensor with scratch memory for its pieces.
Cut make_room_for_pieces(RowTensor& tensor, const cuda::Context& context) {
  const RowTensor from = tensor = without_broadcast(tensor);
  const int64_t row_size = round_up(from.channels, Cut::kChannelStep), head_size = from.rows * row_size;
  const int64_t sample_size = kBf16x3 * (from.heads * head_size);
  tensor.view = {context.scratch<uint16_t>(from.batch * sample_size), from.batch > 1 ? sample_size : 0, head_size,
                 row_size};
  return {from, tensor.view};
}

void add_job(SplitArgs& args, RowTensor& tensor, bool stays, Window window, const cuda::Context& context) {
  const Cut cut = stays ? Cut{without_broadcast(tensor)} : make_room_for_pieces(tensor, context);
  const RowTensor& from = cut.from;
  const int64_t patches =
      int64_t{from.batch} * from.heads * ceil_div(from.rows, kPatch) * ceil_div(from.channels, kPatch);
  args.jobs[args.count] = {cut, window};
  args.first_block[args.count + 1] = args.blocks() + for_threads(patches).blocks;
  ++args.count;
}

}  // namespace

void split_bf16x3(std::span<RowTensor> tensors, const cuda::Context& context) {
  SplitArgs args{};
  for (RowTensor& tensor : tensors) add_job(args, tensor, /*stays=*/false, {}, context);
  cuda::launch_early<split_bf16x3_kernel>({args.blocks(), kThreads}, args, context);
}

const int* split_fp16x2_if_accurate(const ForwardRows& tensors, const cuda::Context& context) {
  constexpr float kCeiling = 65504.f / tile::kFp16InputScale;
  // Only the absolute error of a score matters. So Q and K may be as small as they like, as long as the other one and
  // the scale do not blow their error of 2^-32 up past 2^-23.
  const float gain = fabsf(tensors.scale) * sqrtf(tensors.query.channels);
  const Window factors{.ceiling = kCeiling / fmaxf(gain, 1.f), .floor = 0.f};
  const Window values{.ceiling = kCeiling, .floor = 0x1p-10f};

  SplitArgs args{};
  add_job(args, tensors.value, /*stays=*/false, values, context);
  add_job(args, tensors.key, /*stays=*/false, factors, context);
  add_job(args, tensors.query, tensors.query_stays, factors, context);
  const int64_t flag_words = ceil_div<int64_t>(args.blocks() + 16, sizeof(int));
  int* memory = context.scratch<int>(flag_words + 1);
  args.misfits = reinterpret_cast<bool*>(memory);
  args.pieces = memory + flag_words;

  cuda::launch_early<split_fp16x2_kernel>({args.blocks(), kThreads}, args, context);
  const int64_t resident = 4 * context.device.multiprocessors;
  cuda::launch_early<split_bf16x3_kernel>({smaller(args.blocks(), resident), kThreads}, args, context);
  return args.pieces;
}

}  // namespace sdpa_memeff::passes
