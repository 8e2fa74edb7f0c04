// The ring of stages between the producer and the consumers, and the block's shared memory.
#pragma once

#include "gemm/epilogue.cuh"

namespace hopper {

// With FP8, each slab has room for a scale for each of its weight rows, and then for its tokens'.
// Gathered one by one, those would take a quarter of a step's requests to L2. So where registers
// allow, one stage brings those of SCALE_STEPS steps.
template <class C> constexpr int SCALE_STEPS = C::GATHERS && !C::TRANSPOSED ? 4 : 1;

constexpr int POSTS = 16;  // of the queue: each is a tile in 16 bytes, and a barrier

// Offsets in bytes. The stages come first.
template <class C> struct Memory {
  static constexpr int SCALE_SLAB =
      C::FP8_TOKENS * (C::WEIGHT_ROWS + SCALE_STEPS<C> * C::TILE_TOKENS) * sizeof(float);
  static constexpr int SCALES = C::STAGES * C::STAGE_BYTES;
  static constexpr int STAGING = SCALES + C::STAGES * C::SLABS * SCALE_SLAB;
  static constexpr int BARRIERS = STAGING + C::WARPGROUPS * Epilogue<C>::BYTES;
  static constexpr int QUEUE = BARRIERS + 2 * C::STAGES * 8;
  static constexpr int END = QUEUE + POSTS * (16 + 8);

  static_assert(C::WEIGHT_SLAB % (1024 * C::CLUSTER) == 0 && C::TOKEN_SLAB % 1024 == 0,
                "swizzling");
  static_assert(QUEUE % 16 == 0);
  static_assert(C::BLOCKS_PER_SM * (END + 1024) <= 228 * 1024, "an SM's shared memory");
};

// Each role holds its own position in the ring.
template <class C> class Ring {
 public:
  // The whole warp calls this. The shuffle keeps the compiler from working the address out again in
  // each K step, from a special register that is slow to read.
  __device__ explicit Ring(const char* shared)
      : base_(__shfl_sync(ALL_LANES, shared_address(shared), 0)) {}

  __device__ void init_barriers(int producer_arrivals) const {
    constexpr int READING_WARPS = C::WARPGROUPS * 4 * C::CLUSTER;
    for (int stage = 0; stage < C::STAGES; ++stage) {
      barrier(stage).init(producer_arrivals);
      barrier(C::STAGES + stage).init(READING_WARPS);
    }
    publish_barriers();
  }

  __device__ uint32_t weights() const { return base_ + stage_ * C::STAGE_BYTES; }
  __device__ uint32_t tokens() const { return weights() + C::STAGE_WEIGHTS; }
  __device__ uint32_t scales(int slab) const {
    return base_ + Memory<C>::SCALES + (stage_ * C::SLABS + slab) * Memory<C>::SCALE_SLAB;
  }
  __device__ Barrier full() const { return barrier(stage_); }

  __device__ void wait_until_empty() const { barrier(C::STAGES + stage_).wait(parity_ ^ 1); }
  __device__ void wait_until_full() const { full().wait(parity_); }

  // Gathered tokens come by cp.async, and wgmma reads through another proxy.
  __device__ void show_to_wgmma() const {
    if (C::GATHERS) fence_async_proxy();
  }

  __device__ void open() const { wait_until_full(), show_to_wgmma(); }

  // Each warp tells every block of the cluster, since each of them writes into this stage.
  __device__ void release() const {
    const int lane = threadIdx.x % 32;
    if constexpr (C::CLUSTER == 1) {
      if (lane == 0) barrier(C::STAGES + stage_).arrive();
    } else {
      if (lane < C::CLUSTER) barrier(C::STAGES + stage_).arrive_in_block(lane);
    }
  }

  __device__ void advance() {
    if (++stage_ == C::STAGES) stage_ = 0, parity_ ^= 1;
  }

 private:
  __device__ Barrier barrier(int index) const { return {base_ + Memory<C>::BARRIERS + index * 8}; }

  uint32_t base_, stage_ = 0, parity_ = 0;
};

}  // namespace hopper
