// The ring of stages between the producer and the consumers, and the block's shared memory.
#pragma once

#include "gemm/epilogue.cuh"
#include "hopper/async.cuh"

// With FP8, each slab has room for a scale for each of its weight rows, and then for its tokens'.
// Gathered one by one, those would take a quarter of a step's requests to L2. So where registers
// allow, one stage brings those of SCALE_STEPS steps.
constexpr int SCALE_STEPS = GEMM1 && !TRANSPOSED ? 4 : 1;
constexpr int SCALE_SLAB = FP8_TOKENS * (TILE_CHANNELS + SCALE_STEPS * TILE_TOKENS) * sizeof(float);
constexpr int SCALES_OFFSET = STAGES * STAGE_BYTES;
constexpr int STAGING_OFFSET = SCALES_OFFSET + STAGES * SLABS * SCALE_SLAB;
constexpr int BARRIERS_OFFSET = STAGING_OFFSET + WARPGROUPS * Epilogue::BYTES;
constexpr int SHARED_BYTES = BARRIERS_OFFSET + 2 * STAGES * 8;

static_assert(WEIGHT_SLAB % (1024 * CLUSTER) == 0 && TOKEN_SLAB % 1024 == 0, "swizzle alignment");
static_assert(BLOCKS_PER_SM * (SHARED_BYTES + 1024) <= 228 * 1024, "an SM's shared memory");

// Each role holds its own position in the ring.
class Ring {
 public:
  // The whole warp calls this. The shuffle keeps the compiler from working the address out again in
  // each K step, from a special register that is slow to read.
  __device__ explicit Ring(const char* shared)
      : base_(__shfl_sync(ALL_LANES, shared_address(shared), 0)) {}

  __device__ void init_barriers(int producer_arrivals) const {
    constexpr int READING_WARPS = WARPGROUPS * 4 * CLUSTER;
    for (int stage = 0; stage < STAGES; ++stage) {
      barrier(stage).init(producer_arrivals);
      barrier(STAGES + stage).init(READING_WARPS);
    }
    publish_barriers();
  }

  __device__ uint32_t weights() const { return base_ + stage_ * STAGE_BYTES; }
  __device__ uint32_t tokens() const { return weights() + STAGE_WEIGHTS; }
  __device__ uint32_t scales(int slab) const {
    return base_ + SCALES_OFFSET + (stage_ * SLABS + slab) * SCALE_SLAB;
  }
  __device__ Barrier full() const { return barrier(stage_); }

  __device__ void wait_until_empty() const { barrier(STAGES + stage_).wait(parity_ ^ 1); }
  __device__ void wait_until_full() const { full().wait(parity_); }

  // Each warp tells every block of the cluster, since each of them writes into this stage.
  __device__ void release() const {
    const int lane = threadIdx.x % 32;
    if constexpr (CLUSTER == 1) {
      if (lane == 0) barrier(STAGES + stage_).arrive();
    } else {
      if (lane < CLUSTER) barrier(STAGES + stage_).arrive_in_block(lane);
    }
  }

  __device__ void advance() {
    if (++stage_ == STAGES) stage_ = 0, parity_ ^= 1;
  }

 private:
  __device__ Barrier barrier(int index) const { return {base_ + BARRIERS_OFFSET + index * 8}; }

  uint32_t base_, stage_ = 0, parity_ = 0;
};
