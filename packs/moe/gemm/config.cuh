// A kernel's configuration is one type, C, which pack.toml spells from the kernel's attributes.
#pragma once

#include "gemm/problem.cuh"

// What is multiplied. formats/format.cuh says what a format has.
template <int GEMM, class Weights, bool FP8, int K> struct Product {
  using Format = Weights;
  using T = typename Format::T;  // of the output, and of the tokens unless they are FP8

  static constexpr bool GEMM1 = GEMM == 1;  // applies the activation
  static constexpr bool GATHERS = GEMM1;    // its tokens; or else they lie in the order of the rows
  static constexpr bool FP8_TOKENS = FP8;
  static constexpr int TOKEN_BYTES = FP8 ? 1 : 2;
  // A stage holds TILE_K of K, as slabs. A slab is 128 bytes of each token, and four MMA steps.
  static constexpr int TILE_K = K, SLAB_K = ROW_BYTES / TOKEN_BYTES, SLABS = K / SLAB_K;
  static_assert(K % SLAB_K == 0);

  __device__ static int k_steps(const Problem& problem) { return ceil_div(problem.depth, K); }
};

// The MMA's M side takes the tokens, or if TRANSPOSE the weights. M comes in steps of 64 and N in
// steps of 8, so the transposed form wastes far less on an expert with few rows.
template <int M, int N, int STEP, bool TRANSPOSE> struct Tiles {
  static constexpr bool TRANSPOSED = TRANSPOSE;
  static constexpr int TILE_M = M, TILE_N = N;
  static constexpr int TOKEN_STEP = STEP;  // a tile's work follows its rows, in these steps
  static constexpr int TILE_TOKENS = TRANSPOSE ? N : M;
  static constexpr int WEIGHT_ROWS = TRANSPOSE ? M : N;  // gate and up together
  static_assert(N % 8 == 0 && WEIGHT_ROWS % 32 == 0);
};

template <int MULTIPLYING, int RING, int PER_SM, int TOGETHER> struct Blocks {
  static constexpr int WARPGROUPS = MULTIPLYING;  // they split each tile along M
  static constexpr int STAGES = RING, BLOCKS_PER_SM = PER_SM;
  static constexpr int CLUSTER = TOGETHER;  // its blocks share weights where they can
};

// A GEMM on sorted rows, on Hopper or elsewhere. Given HANDOVER_STAGES, GEMM2 makes do with those.
// A whole tile's results then fit beside them, for spare warps to store.
template <class Product, class Tiles, class Blocks, bool FINALIZE, int HANDOVER_STAGES = 0>
struct Grouped : Product, Tiles, Blocks {
  static constexpr bool FUSED_FINALIZE = FINALIZE, HANDS_OVER = !Product::GEMM1 && HANDOVER_STAGES;
  static constexpr int STAGES = HANDS_OVER ? HANDOVER_STAGES : Blocks::STAGES;
  static constexpr int GROUP_M = Tiles::TILE_M / Blocks::WARPGROUPS, M_BLOCKS = GROUP_M / 64;
  static_assert(GROUP_M % 64 == 0 && !(Product::GEMM1 && FINALIZE));

  // A stage holds the weights, and then the tokens.
  static constexpr int WEIGHT_SLAB = Tiles::WEIGHT_ROWS * ROW_BYTES;
  static constexpr int TOKEN_SLAB = Tiles::TILE_TOKENS * ROW_BYTES;
  static constexpr int STAGE_WEIGHTS =
      round_up(Product::Format::bytes(Tiles::WEIGHT_ROWS, Product::TILE_K), 1024);
  static constexpr int STAGE_BYTES = STAGE_WEIGHTS + Product::SLABS * TOKEN_SLAB;
};

// A GEMM1 whose tokens are already in the order of the rows, so that TMA can load them.
template <class Grouped> struct OnRows : Grouped {
  static constexpr bool GATHERS = false;
};

// A warpgroup's results. Of value [i][j][r], in the thread at `lane` of `warp`:
//   m = 64 i + 16 warp + lane / 4 + 8 (r / 2),   n = 8 j + 2 (lane % 4) + r % 2
template <class C> using Accumulators = float[C::M_BLOCKS][C::TILE_N / 8][4];

// Calls `body(i, j, r)` for each value in the first N columns.
template <class C, int N = C::TILE_N, class Body> __device__ void for_values(Body body) {
#pragma unroll
  for (int v = 0; v < C::M_BLOCKS * N / 2; ++v) {
    body(v % C::M_BLOCKS, v / C::M_BLOCKS / 4, v / C::M_BLOCKS % 4);
  }
}

// Calls `body<N>()` with the narrowest N that covers this many tokens.
template <class C, int N = C::TOKEN_STEP, class Body>
__device__ void with_width(int tokens, Body body) {
  if constexpr (N >= C::TILE_N) {
    body.template operator()<C::TILE_N>();
  } else if (tokens <= N) {
    body.template operator()<N>();
  } else {
    with_width<C, N + C::TOKEN_STEP>(tokens, body);
  }
}

// Makes the compiler treat the first N columns as changed here.
template <class C, int N = C::TILE_N> __device__ void pin(Accumulators<C>& acc) {
  for_values<C, N>([&](int i, int j, int r) { asm volatile("" : "+f"(acc[i][j][r])::"memory"); });
}
