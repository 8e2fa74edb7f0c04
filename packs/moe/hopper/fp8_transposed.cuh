// Multiplies a tile of FP8 weights, on the M side, by a few FP8 tokens.
#pragma once

#include "hopper/fp8_scales.cuh"
#include "hopper/wgmma.cuh"

namespace hopper {

template <class C, int N, bool BLOCKS>
__device__ void multiply_scaled(Accumulators<C>& acc, Ring<C>& ring, const Problem& problem,
                                int m) {
  const int k_steps = C::k_steps(problem),
            own = threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4;
  const int row = (m + own) & -scale_row_step(problem);
  for_values<C, N>([&](int i, int j, int r) { acc[i][j][r] = 0; });
  float part[N / 8][4], of_row[C::M_BLOCKS][2];
  int step = 0;
#pragma unroll 1
  do {
    ring.open();
    const uint64_t a = operand_at(ring.weights() + m * ROW_BYTES), b = operand_at(ring.tokens());
#pragma unroll
    for (int slab = 0; slab < C::SLABS; ++slab) {
      float of_token[N / 8][2];
#pragma unroll
      for (int j = 0; j < N / 8; ++j) {
        read_scale_pair(of_token[j], ring.scales(slab),
                        C::WEIGHT_ROWS + 8 * j + threadIdx.x % 4 * 2);
      }
#pragma unroll
      for (int h = 0; h < 2 * C::M_BLOCKS; ++h) {
        of_row[h / 2][h % 2] = read_scale(ring.scales(slab), row + h / 2 * 64 + h % 2 * 8);
      }
#pragma unroll
      for (int i = 0; i < C::M_BLOCKS; ++i) {
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          Wgmma<N>::run_fp8(part, a + (slab * C::WEIGHT_SLAB + i * 64 * ROW_BYTES) / 16 + k * 2,
                            b + slab * C::TOKEN_SLAB / 16 + k * 2, k);
        }
        wgmma_commit();
        wgmma_wait<0>();
        if (slab == C::SLABS - 1 && i == C::M_BLOCKS - 1) __syncwarp(), ring.release();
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
  if (!BLOCKS) for_values<C, N>([&](int i, int j, int r) { acc[i][j][r] *= of_row[i][r / 2]; });
}

template <class C, int N>
__device__ void multiply_fp8_transposed(Accumulators<C>& acc, Ring<C>& ring, const Problem& problem,
                                        int m) {
  if (problem.weight_scales.column) return multiply_scaled<C, N, true>(acc, ring, problem, m);
  multiply_scaled<C, N, false>(acc, ring, problem, m);
}

}  // namespace hopper
