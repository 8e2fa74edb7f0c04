// Multiplies a tile of FP8 weights, on the M side, by a few FP8 tokens.
#pragma once

#include "hopper/fp8_scales.cuh"
#include "hopper/in_place.cuh"
#include "hopper/wgmma.cuh"

template <int N, bool BLOCKS>
__device__ void multiply_scaled(Accumulators& acc, Ring& ring, const Problem& problem, int m) {
  const int k_steps = problem.k_steps(),
            own = threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4;
  const int row = (m + own) & -scale_row_step(problem);
  const auto for_values = [](auto body) {
#pragma unroll
    for (int v = 0; v < M_BLOCKS * N / 2; ++v)
      body(v % M_BLOCKS, v / M_BLOCKS / 4, v / M_BLOCKS % 4);
  };
  for_values([&](int i, int j, int r) { acc[i][j][r] = 0; });
  float part[N / 8][4], of_row[M_BLOCKS][2];
  int step = 0;
#pragma unroll 1
  do {
    ring.wait_until_full();
    if (GEMM1) fence_async_proxy();
    const uint64_t a = operand_at(ring.weights() + m * ROW_BYTES), b = operand_at(ring.tokens());
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      float of_token[N / 8][2];
#pragma unroll
      for (int j = 0; j < N / 8; ++j) {
        read_scale_pair(of_token[j], ring.scales(slab),
                        TILE_CHANNELS + 8 * j + threadIdx.x % 4 * 2);
      }
#pragma unroll
      for (int h = 0; h < 2 * M_BLOCKS; ++h) {
        of_row[h / 2][h % 2] = read_scale(ring.scales(slab), row + h / 2 * 64 + h % 2 * 8);
      }
#pragma unroll
      for (int i = 0; i < M_BLOCKS; ++i) {
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          Wgmma<N>::run_fp8(part, a + (slab * WEIGHT_SLAB + i * 64 * ROW_BYTES) / 16 + k * 2,
                            b + slab * TOKEN_SLAB / 16 + k * 2, k);
        }
        wgmma_commit();
        wgmma_wait<0>();
        if (slab == SLABS - 1 && i == M_BLOCKS - 1) __syncwarp(), ring.release();
#pragma unroll
        for (int v = 0; v < N / 2; ++v) {
          const int j = v / 4, r = v % 4;
          const float scale = of_token[j][r % 2] * (BLOCKS ? of_row[i][r / 2] : 1.0f);
          promote(acc[i][j][r], part[j][r], scale);
        }
      }
    }
    ring.advance();
  } while (++step < k_steps);
  if (!BLOCKS) for_values([&](int i, int j, int r) { acc[i][j][r] *= of_row[i][r / 2]; });
}

template <int N>
__device__ void multiply(Accumulators& acc, Ring& ring, const Problem& problem, int m) {
  if (problem.weight_scales.column) return multiply_scaled<N, true>(acc, ring, problem, m);
  multiply_scaled<N, false>(acc, ring, problem, m);
}
