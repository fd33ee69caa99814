#include "cuda/prepare/pass.cuh"
#include "cuda/prepare/pieces.h"

namespace sdpa_memeff::prepare {
namespace {

constexpr int kMostTensors = 4;
constexpr int kPieces = tile::pieces_of(DType::f32);

struct SplitArgs {
  Rows from[kMostTensors];
  RowView to[kMostTensors];
  int64_t first_block[kMostTensors + 1];
};

// A thread takes 8 channels, so that each piece is a 16-byte store.
__global__ void __launch_bounds__(kThreads) split_kernel(const __grid_constant__ SplitArgs args) {
  begin_pass();
  int index = 0;
  while (blockIdx.x >= args.first_block[index + 1]) ++index;
  const Rows& from = args.from[index];
  Digits digits = digits_of(thread_in_grid() - args.first_block[index] * kThreads);
  const int channel = 8 * digits.take(ceil_div(from.channels, 8));
  const int row = digits.take(from.rows), head = digits.take(from.heads);
  const int64_t batch = digits.rest;
  if (batch >= from.batch) return;

  using Chunk = tile::Chunk<DType::f32>;
  const float* source = from.view.row<float>(batch, head, row) + channel;
  Chunk chunks[2] = {Chunk::load(source), channel + 4 < from.channels ? Chunk::load(source + 4) : Chunk{}};
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = tile::take_piece(chunks[i / 2].values[i % 2 * 2], chunks[i / 2].values[i % 2 * 2 + 1]);
    uint16_t* target = args.to[index].row<uint16_t>(batch, int64_t{piece} * from.heads + head, row) + channel;
    *reinterpret_cast<uint4*>(target) = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
  }
}

}  // namespace

void split_into_pieces(std::span<Rows> tensors, const cuda::Context& context) {
  SplitArgs args{};
  int count = 0;
  for (Rows& tensor : tensors) {
    if (!tensor.view.batch_stride) tensor.batch = 1;
    if (!tensor.view.head_stride) tensor.heads = 1;
    const int64_t row_size = round_up(tensor.channels, 8), head_size = tensor.rows * row_size;
    const int64_t sample_size = kPieces * (tensor.heads * head_size);
    args.from[count] = tensor;
    tensor.view = {context.scratch<uint16_t>(tensor.batch * sample_size), tensor.batch > 1 ? sample_size : 0, head_size,
                   row_size};
    args.to[count] = tensor.view;
    args.first_block[count + 1] =
        args.first_block[count] + for_threads(tensor.batch * sample_size / kPieces / 8).blocks;
    ++count;
  }
  cuda::launch_early<split_kernel>({args.first_block[count], kThreads}, args, context);
}

}  // namespace sdpa_memeff::prepare
