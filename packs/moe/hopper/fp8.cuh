// Multiplies many FP8 tokens, on the M side, by a tile of FP8 weights. A thread then has only two
// tokens and four blocks of weights, so scaling costs one instruction for each value.
//
// A warpgroup takes nearly as long over its own wgmmas and scaling as the tensor cores do over
// both's. So all else lies beside its wgmmas, which includes the wait for the next stage.
#pragma once

#include "hopper/fp8_scales.cuh"
#include "hopper/wgmma.cuh"

namespace hopper {

// A thread's scales for one step.
template <class C> class StepScales {
 public:
  __device__ StepScales(const Problem& problem, int m) : blocks_(problem.weight_scales.column) {
    const int lane = threadIdx.x % 32, token = m + threadIdx.x % WARPGROUP / 32 * 16 + lane / 4;
    // A token's four lanes each keep the scale of one step. The shuffle keeps ptxas from working
    // the place out again between the wgmmas, from a special register that is slow to read.
    place_ = __shfl_sync(ALL_LANES, C::WEIGHT_ROWS + token * STEPS + lane % STEPS, lane);
  }

  __device__ void read(const Ring<C>& ring, int step) {
    read_words<BLOCK_SCALES>(of_block_, ring.scales(0));
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float fresh = read_scale(ring.scales(0), place_ + 8 * h * STEPS);
      held_[h] = step % STEPS ? held_[h] : fresh;
    }
  }

  __device__ float of_token(int h, int step) const {
    return STEPS == 1 ? held_[h] : __shfl_sync(ALL_LANES, held_[h], step, STEPS);
  }

  __device__ float of_block(int half, int up) const {
    return blocks_ ? __uint_as_float(of_block_[2 * half + up]) : 1.0f;
  }

 private:
  static constexpr int STEPS = SCALE_STEPS<C>;

  bool blocks_;
  int place_;
  float held_[2] = {};
  uint32_t of_block_[BLOCK_SCALES];
};

template <class C, int N>
__device__ void multiply_fp8(Accumulators<C>& acc, Ring<C>& ring, const Problem& problem, int m) {
  static_assert(C::M_BLOCKS == 1 && C::SLABS == 1 && N == BLOCK_SCALES / 2 * 128);
  const int k_steps = C::k_steps(problem);
#pragma unroll
  for (int v = 0; v < N / 2; ++v) acc[0][v / 4][v % 4] = 0;
  float part[16][4];
  StepScales<C> scales(problem, m);
  int step = 0;
  const auto open_stage = [&] {
    ring.wait_until_full();
    if (C::GEMM1) fence_async_proxy();
    __syncwarp();
    scales.read(ring, step);
  };
  open_stage();
#pragma unroll 1
  do {
    const uint64_t a = operand_at(ring.tokens() + m * ROW_BYTES), b = operand_at(ring.weights());
    const auto start = [&](int half) {
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        Wgmma<128>::run_fp8(part, a + k * 2, b + half * 128 * ROW_BYTES / 16 + k * 2, k);
      }
      wgmma_commit();
    };
    float products[2][2][2];
    const auto finish = [&](int half) {
#pragma unroll
      for (int v = 0; v < 64; ++v) {
        const int j = v / 4, r = v % 4;
        promote(acc[0][half * 16 + j][r], part[j][r], products[half][r / 2][j % 2]);
      }
    };
    const float of_token[] = {scales.of_token(0, step), scales.of_token(1, step)};
    start(0);
#pragma unroll
    for (int v = 0; v < 8; ++v) {
      float& product = products[v / 4][v / 2 % 2][v % 2];
      product = of_token[v / 2 % 2] * scales.of_block(v / 4, v % 2);
      asm volatile("" : "+f"(product));
    }
    wgmma_wait<0>();
    finish(0);
    start(1);
    const Ring<C> spent = ring;
    const bool more = ++step < k_steps;
    if (more) ring.advance();
    open_stage();  // or the last one again, which costs less than a branch
    wgmma_wait<0>();
    if (more) spent.release();
    finish(1);
  } while (step < k_steps);
  if (!problem.weight_scales.column) {  // the last stage has a scale for each weight row
#pragma unroll
    for (int j = 0; j < N / 8; ++j) {
      float of_row[2];
      read_scale_pair(of_row, ring.scales(0), 8 * j + threadIdx.x % 4 * 2);
#pragma unroll
      for (int r = 0; r < 4; ++r) acc[0][j][r] *= of_row[r % 2];
    }
  }
  __syncwarp();
  ring.release();
  ring.advance();
}

}  // namespace hopper
