// W4A8: multiplies FP8 tokens by a tile of weights that the format decodes to E4M3 in registers.
//
// A group of weights is a slab, so its scale joins the promotion. A token has one scale for all of
// K: a second multiplication for each value would leave FP8 no faster than 16 bits.
#pragma once

#include "hopper/fp8_scales.cuh"
#include "hopper/wgmma.cuh"

namespace hopper {

// The columns whose products fit in the registers that the sums leave.
template <class C> constexpr int PART = round_up(C::TILE_N / ceil_div(C::TILE_N, 128), 16);

// Adds a slab's products to the columns from FIRST to N. `decode(k)` fills a[k], and runs while the
// wgmma before it does.
template <class C, int N, int FIRST = 0, class Decode>
__device__ void add_scaled(float (*sums)[4], float (*part)[4], const Fragment (&a)[4], uint64_t b,
                           float2 of_rows, Decode decode) {
  constexpr int WIDTH = round_up((N - FIRST) / ceil_div(N - FIRST, PART<C>), 16);
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    if (!FIRST) decode(k);
    if (!k || !FIRST) wgmma_begin();
    Wgmma<WIDTH>::run_fp8(part, a[k], b + FIRST * ROW_BYTES / 16 + k * 2, k);
  }
  wgmma_commit();
  wgmma_wait<0>();
#pragma unroll
  for (int v = 0; v < WIDTH / 2; ++v) {
    promote(sums[FIRST / 8 + v / 4][v % 4], part[v / 4][v % 4], v % 4 / 2 ? of_rows.y : of_rows.x);
  }
  if constexpr (FIRST + WIDTH < N) {
    add_scaled<C, N, FIRST + WIDTH>(sums, part, a, b, of_rows, decode);
  }
}

template <class C, int N>
__device__ void multiply_fp8_from_registers(Accumulators<C>& acc, Ring<C>& ring,
                                            const Problem& problem, int m) {
  static_assert(C::TRANSPOSED && C::SLABS == 1);
  using Slab = typename C::Format::template Fp8Slab<C>;
  const int k_steps = C::k_steps(problem);
  for_values<C, N>([&](int i, int j, int r) { acc[i][j][r] = 0; });
  float part[PART<C> / 8][4] = {};  // left undefined, ptxas serializes some widths
#pragma unroll 1
  for (int step = 1;; ++step, ring.advance()) {
    ring.wait_until_full();
    if (C::GEMM1) fence_async_proxy();
#pragma unroll
    for (int i = 0; i < C::M_BLOCKS; ++i) {
      const Slab slab(ring.weights(), m / 64 + i, 0);
      Fragment a[4];
      add_scaled<C, N>(acc[i], part, a, operand_at(ring.tokens()), slab.scales(), [&](int k) {
        slab.decode(a[k], k);
        asm volatile("" : "+r"(a[k][0]), "+r"(a[k][1]), "+r"(a[k][2]), "+r"(a[k][3]));
      });
    }
    if (step == k_steps) break;
    ring.release();
  }
#pragma unroll
  for (int j = 0; j < N / 8; ++j) {  // the last stage has the tokens' scales
    float of_token[2];
    read_scale_pair(of_token, ring.scales(0), C::WEIGHT_ROWS + 8 * j + threadIdx.x % 4 * 2);
#pragma unroll
    for (int v = 0; v < 4 * C::M_BLOCKS; ++v) acc[v / 4][j][v % 4] *= of_token[v % 2] * Slab::GAIN;
  }
  __syncwarp();
  ring.release();
  ring.advance();
}

}  // namespace hopper
