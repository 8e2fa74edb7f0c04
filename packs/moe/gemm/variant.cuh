// What pack.toml's attributes mean for a grouped GEMM's tiles, on Hopper or elsewhere.
//
// The MMA's M side takes the tokens, or with `transpose_mma_output` the weights. M comes in steps
// of 64 and N in steps of 8, so the transposed form wastes far less on an expert with few rows.
#pragma once

#include "gemm/problem.cuh"

constexpr bool FUSED_FINALIZE = VARIANT_FUSED_FINALIZE;
constexpr bool TRANSPOSED = VARIANT_TRANSPOSE_MMA_OUTPUT;
constexpr int TILE_M = VARIANT_TILE_M, TILE_N = VARIANT_TILE_N;
constexpr int BLOCKS_PER_SM = VARIANT_BLOCKS_PER_SM;
constexpr int CLUSTER = VARIANT_CLUSTER_BLOCKS;  // they share weights where they can
constexpr int TOKEN_STEP = VARIANT_TOKEN_STEP;   // a tile's work follows its rows, in these steps

// The warpgroups that multiply split each tile along M.
constexpr int WARPGROUPS = VARIANT_WARPGROUPS;
constexpr int GROUP_M = TILE_M / WARPGROUPS;
constexpr int M_BLOCKS = GROUP_M / 64;

constexpr int TILE_TOKENS = TRANSPOSED ? TILE_N : TILE_M;
constexpr int TILE_CHANNELS = TRANSPOSED ? TILE_M : TILE_N;  // weight rows, gate and up together

static_assert(GROUP_M % 64 == 0 && TILE_N % 8 == 0 && TILE_CHANNELS % 16 == 0);
static_assert(!(GEMM1 && FUSED_FINALIZE));

// A stage holds TILE_K of the weights and then of the tokens, as slabs of 128-byte rows or as
// units.
constexpr int SLAB_K = ROW_BYTES / TOKEN_BYTES, SLABS = TILE_K / SLAB_K;
constexpr int WEIGHT_SLAB = TILE_CHANNELS * ROW_BYTES, TOKEN_SLAB = TILE_TOKENS * ROW_BYTES;
constexpr int STAGE_WEIGHTS = FOUR_BIT ? round_up(TILE_CHANNELS / 64 * SLABS * UNIT_BYTES, 1024)
                                       : TILE_CHANNELS * TILE_K * WEIGHT_BYTES;
constexpr int STAGE_BYTES = STAGE_WEIGHTS + SLABS * TOKEN_SLAB;
static_assert(TILE_K % SLAB_K == 0);

// A warpgroup's results. Of value [i][j][r], in the thread at `lane` of `warp`:
//   m = 64 i + 16 warp + lane / 4 + 8 (r / 2),   n = 8 j + 2 (lane % 4) + r % 2
using Accumulators = float[M_BLOCKS][TILE_N / 8][4];

// Makes the compiler treat the first N columns as changed here.
template <int N = TILE_N> __device__ void pin(Accumulators& acc) {
#pragma unroll
  for (int v = 0; v < M_BLOCKS * N / 2; ++v) {
    asm volatile("" : "+f"(acc[v % M_BLOCKS][v / M_BLOCKS / 4][v / M_BLOCKS % 4])::"memory");
  }
}
