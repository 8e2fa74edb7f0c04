// W4A8: multiplies FP8 tokens by a tile of weights that the format decodes to E4M3 in registers.
//
// A group of weights is a slab, so its scale joins the promotion. A token has one scale for all of
// K: a second multiplication for each value would leave FP8 no faster than 16 bits.
#pragma once

#include "hopper/fp8_scales.cuh"
#include "hopper/wgmma.cuh"

namespace hopper {

// Adds a slab's products to the first N columns. Its second half is decoded beside the first's
// wgmmas. `fetch()` runs beside the last, when the codes have no more use.
template <int N, class Slab, class Fetch>
__device__ void add_scaled(float (*sums)[4], float (*part)[4], const Slab& slab, uint64_t b,
                           Fetch fetch) {
  const float2 of_rows = slab.scales();
  Fragment a[4];
#pragma unroll
  for (int first = 0; first < 4; first += 2) {
#pragma unroll
    for (int k = first; k < first + 2; ++k) {
      slab.decode(a[k], k);
      asm volatile("" : "+r"(a[k][0]), "+r"(a[k][1]), "+r"(a[k][2]), "+r"(a[k][3]));
    }
    wgmma_begin();
#pragma unroll
    for (int k = first; k < first + 2; ++k) Wgmma<N>::run_fp8(part, a[k], b + k * 2, k);
  }
  wgmma_commit();
  fetch();
  wgmma_wait<0>();
#pragma unroll
  for (int v = 0; v < N / 2; ++v) {
    promote(sums[v / 4][v % 4], part[v / 4][v % 4], v % 4 / 2 ? of_rows.y : of_rows.x);
  }
}

template <class C, int N>
__device__ void multiply_fp8_from_registers(Accumulators<C>& acc, Ring<C>& ring,
                                            const Problem& problem, int m) {
  static_assert(C::TRANSPOSED && C::SLABS == 1);
  using Slab = typename C::Format::template Fp8Slab<C>;
  const int k_steps = C::k_steps(problem);
  for_values<C, N>([&](int i, int j, int r) { acc[i][j][r] = 0; });
  float part[C::TILE_N / 8][4] = {};  // left undefined, ptxas serializes some widths
  ring.open();
  Slab slab(ring.weights(), m / 64, 0);
  int step = 0;
#pragma unroll 1
  do {
    const Ring<C> spent = ring;
    const bool more = ++step < k_steps;
#pragma unroll
    for (int i = 0; i < C::M_BLOCKS; ++i) {
      add_scaled<N>(acc[i], part, slab, operand_at(spent.tokens()), [&] {
        if (i == C::M_BLOCKS - 1) {
          if (more) ring.advance();
          ring.open();  // or the last one again, which costs less than a branch
        }
        slab = Slab(ring.weights(), m / 64 + (i + 1) % C::M_BLOCKS, 0);
      });
    }
    if (more) spent.release();
  } while (step < k_steps);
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
