// Multiplies many FP8 tokens, on the M side, by a tile of FP8 weights. A thread then has only two
// tokens and four blocks of weights, so scaling costs one instruction for each value.
#pragma once

#include "hopper/fp8_scales.cuh"
#include "hopper/wgmma.cuh"

namespace hopper {

template <class C, int N>
__device__ void multiply_fp8(Accumulators<C>& acc, Ring<C>& ring, const Problem& problem, int m) {
  static_assert(C::M_BLOCKS == 1 && C::SLABS == 1 && N == BLOCK_SCALES / 2 * 128);
  constexpr int STEPS = SCALE_STEPS<C>;
  const int k_steps = C::k_steps(problem), lane = threadIdx.x % 32;
  const int token = m + threadIdx.x % WARPGROUP / 32 * 16 + lane / 4;
  // A token's four lanes each keep the scale of one step. The shuffle keeps ptxas from working the
  // place out again between the wgmmas, from a special register that is slow to read.
  const int place = __shfl_sync(ALL_LANES, C::WEIGHT_ROWS + token * STEPS + lane % STEPS, lane);
  const bool blocks = problem.weight_scales.column;
#pragma unroll
  for (int v = 0; v < N / 2; ++v) acc[0][v / 4][v % 4] = 0;
  float part[16][4], held[2] = {};
  int step = 0;
#pragma unroll 1
  while (true) {
    ring.wait_until_full();
    if (C::GEMM1) fence_async_proxy();
    const uint64_t a = operand_at(ring.tokens() + m * ROW_BYTES), b = operand_at(ring.weights());
    const auto start = [&](int half) {
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        Wgmma<128>::run_fp8(part, a + k * 2, b + half * 128 * ROW_BYTES / 16 + k * 2, k);
      }
      wgmma_commit();
    };
    float of_token[2], of_block[2][2] = {{1, 1}, {1, 1}};
    const auto finish = [&](int half) {
#pragma unroll
      for (int v = 0; v < 64; ++v) {
        const int j = v / 4, r = v % 4;
        promote(acc[0][half * 16 + j][r], part[j][r], of_token[r / 2] * of_block[half][j % 2]);
      }
    };
    start(0);
    __syncwarp();  // or the wait for these scales is put between the wgmmas
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float fresh = read_scale(ring.scales(0), place + 8 * h * STEPS);
      held[h] = step % STEPS ? held[h] : fresh;
      of_token[h] = STEPS == 1 ? held[h] : __shfl_sync(ALL_LANES, held[h], step, STEPS);
      if (blocks) read_scale_pair(of_block[h], ring.scales(0), 2 * h);
    }
    const bool last = ++step == k_steps;
    wgmma_wait<0>();
    finish(0);
    start(1);
    wgmma_wait<0>();
    if (!last) __syncwarp(), ring.release();
    finish(1);
    if (last) break;
    ring.advance();
  }
  if (!blocks) {  // the last stage has a scale for each weight row
#pragma unroll
    for (int j = 0; j < N / 8; ++j) {
      float of_row[2];
      read_scale_pair(of_row, ring.scales(0), 8 * j + lane % 4 * 2);
#pragma unroll
      for (int r = 0; r < 4; ++r) acc[0][j][r] *= of_row[r % 2];
    }
  }
  __syncwarp();
  ring.release();
  ring.advance();
}

}  // namespace hopper
