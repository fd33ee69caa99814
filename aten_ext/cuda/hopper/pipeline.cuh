// How the warps of a block hand each other buffers, and the tensor cores.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/tile/fragment.cuh"

namespace sdpa_memeff::hopper {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = 32 * kWarpgroupWarps;

// The same value in every lane, in a way that the compiler can see, so that it uses the uniform registers.
SDPA_DEVICE int uniform(int value) { return __shfl_sync(tile::kAllLanes, value, 0); }

// Counts on a barrier once for the whole warp.
SDPA_DEVICE void warp_arrive(ptx::MBarrier& barrier) {
  __syncwarp();
  if (tile::lane_index() == 0) ptx::mbarrier_arrive(barrier);
  __syncwarp();  // Or ptxas may conclude that the lanes drift apart, and use no uniform registers.
}

// Tells whoever waits on the barrier that TMA may overwrite what this warp has loaded from shared memory. The barrier
// alone does not order those loads before TMA's writes, and on a busy multiprocessor they do get overtaken.
SDPA_DEVICE void finish_reading(ptx::MBarrier& barrier) {
  ptx::fence_async_shared();
  warp_arrive(barrier);
}

// The barriers of a ring of buffers that writers fill and readers empty, in order. Each side counts the buffers that
// it has passed, and names a buffer by that count.
template <int kStages>
struct Ring {
  ptx::MBarrier full[kStages];
  ptx::MBarrier empty[kStages];

  SDPA_DEVICE void init(int writers, int reader_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::mbarrier_init(full[stage], writers);
      ptx::mbarrier_init(empty[stage], reader_warps);
    }
  }

  SDPA_DEVICE static int stage(uint32_t count) { return count % kStages; }

  // Both return the stage.
  SDPA_DEVICE int wait_empty(uint32_t count) {
    ptx::mbarrier_wait(empty[stage(count)], ~(count / kStages) & 1);
    return stage(count);
  }
  SDPA_DEVICE int wait_full(uint32_t count) {
    ptx::mbarrier_wait(full[stage(count)], count / kStages & 1);
    return stage(count);
  }

  // The buffer is full once TMA has delivered these bytes to the barrier returned.
  SDPA_DEVICE ptx::MBarrier& expect(int stage, uint32_t bytes) {
    ptx::mbarrier_arrive_expecting(full[stage], bytes);
    return full[stage];
  }

  SDPA_DEVICE void release(uint32_t count) { finish_reading(empty[stage(count)]); }

  // Only for a buffer that this warp has not loaded from since its last fence, such as one that wgmma alone reads, or
  // that TMA never writes. A fence also waits for the warp's stores to global memory, so main loops avoid idle ones.
  SDPA_DEVICE void release_unfenced(uint32_t count) { warp_arrive(empty[stage(count)]); }
};

// A ring whose buffers are small messages from one warp.
template <class Message, int kStages>
struct Mailbox : Ring<kStages> {
  Message messages[kStages];

  SDPA_DEVICE void send(uint32_t count, const Message& message) {
    const int stage = this->wait_empty(count);
    if (ptx::elect_one()) {
      messages[stage] = message;
      ptx::mbarrier_arrive(this->full[stage]);
    }
  }

  // Stays valid until release().
  SDPA_DEVICE const Message& receive(uint32_t count) { return messages[this->wait_full(count)]; }
  SDPA_DEVICE void release(uint32_t count) { this->release_unfenced(count); }
};

// Takes registers from each thread of one warpgroup to the same thread of another. Both count the messages.
template <int kChunks>  // Of 16 bytes, at most.
struct Handover : Ring<1> {
  uint4 chunks[kChunks][kWarpgroupThreads];

  SDPA_DEVICE void init() { Ring::init(kWarpgroupWarps, kWarpgroupWarps); }

  template <class Message>
  SDPA_DEVICE void send(uint32_t count, const Message& message) {
    const auto packed = __builtin_bit_cast(Packed<Message>, message);
    wait_empty(count);
#pragma unroll
    for (int i = 0; i < packed.kCount; ++i) chunks[i][threadIdx.x % kWarpgroupThreads] = packed.chunks[i];
    warp_arrive(full[0]);
  }

  template <class Message>
  SDPA_DEVICE Message receive(uint32_t count) {
    Packed<Message> packed;
    wait_full(count);
#pragma unroll
    for (int i = 0; i < packed.kCount; ++i) packed.chunks[i] = chunks[i][threadIdx.x % kWarpgroupThreads];
    release_unfenced(count);
    return __builtin_bit_cast(Message, packed);
  }

 private:
  template <class Message>
  struct Packed {
    static constexpr int kCount = sizeof(Message) / sizeof(uint4);
    static_assert(kCount <= kChunks, "the message is too long");
    uint4 chunks[kCount];
  };
};

// Ping-pong: warpgroups start their products in strict rotation. Left alone they fall into step, and the tensor cores
// idle while all of them do softmax at once.
template <int kWarpgroups>
class PingPong {
 public:
  SDPA_DEVICE explicit PingPong(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kWarpgroups - 1) pass();
  }

  SDPA_DEVICE void take() const {
    if constexpr (kWarpgroups > 1) ptx::named_barrier_sync(1 + warpgroup_, 2 * kWarpgroupThreads);
  }

  SDPA_DEVICE void pass() const {
    const int next = warpgroup_ == kWarpgroups - 1 ? 0 : warpgroup_ + 1;
    if constexpr (kWarpgroups > 1) ptx::named_barrier_arrive(1 + next, 2 * kWarpgroupThreads);
  }

 private:
  int warpgroup_;
};

// The same for two warpgroups that have each written half of an operand: the first starts once the second has come
// this far, and the second once the first has started.
template <class Start>
SDPA_DEVICE void start_in_turn(int warpgroup, Start start) {
  if (warpgroup == 1) ptx::named_barrier_arrive(1, 2 * kWarpgroupThreads);
  ptx::named_barrier_sync(1 + warpgroup, 2 * kWarpgroupThreads);
  start();
  if (warpgroup == 0) ptx::named_barrier_arrive(2, 2 * kWarpgroupThreads);
}

// A block is kConsumers warpgroups that compute, then the warps that move data for them. To hand their registers over,
// those have to be a whole warpgroup; beside a single consumer there are enough without, and there is only one.
template <int kConsumers>
struct Roles {
  static constexpr int kConsumerWarps = kWarpgroupWarps * kConsumers;
  static constexpr int kThreads = kConsumers * kWarpgroupThreads + (kConsumers > 1 ? kWarpgroupThreads : 32);

  template <int kProducerRegisters, class Produce, class Consume>
  SDPA_DEVICE static void run(Produce produce, Consume consume) {
    constexpr int kAtLaunch = 65536 / kThreads / 8 * 8;
    constexpr int kConsumerRegisters = (kAtLaunch * (kConsumers + 1) - kProducerRegisters) / kConsumers / 8 * 8;
    const int warp = uniform(threadIdx.x / 32) & 15;  // The mask shows that it is not negative.
    if (warp >= kConsumerWarps) {
      if constexpr (kConsumers > 1) ptx::shrink_registers<kProducerRegisters>();
      produce(uniform(threadIdx.x / 32) & 3);  // Found anew: ptxas may spill a value that both roles keep.
      __syncwarp();
    } else {
      if constexpr (kConsumers > 1) ptx::grow_registers<kConsumerRegisters>();
      consume(warp);
      __syncwarp();  // As in warp_arrive().
    }
  }
};

}  // namespace sdpa_memeff::hopper
