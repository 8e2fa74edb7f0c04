// The K loop for FP8 weights, with FP8 or 16-bit tokens. Each slab is summed by itself, and then
// scaled and added in FP32. Eight tokens go through a whole slab at once, so its sums are few.
#pragma once

#include "portable/loader.cuh"

namespace portable {

// The test of `width` also keeps ptxas from loading so far ahead that it spills.
template <class C>
__device__ void add_scaled_slab(Accumulators<Share<C>>& acc, const Problem& problem, uint32_t stage,
                                int slab, int width) {
  using S = Share<C>;
  const int lane = threadIdx.x % 32, column = slab * C::SLAB_K / FP8_GROUP;
  const int row = 64 * S::first_block() + threadIdx.x % WARPGROUP / 32 * 16 + lane / 4;
  Fragment a[S::M_BLOCKS][4];
  uint32_t of_row[S::M_BLOCKS][2];
#pragma unroll
  for (int i = 0; i < S::M_BLOCKS; ++i) {
    C::Format::template decode<C>(a[i], problem, stage, S::first_block() + i, slab);
    read_words<1>(of_row[i], scale_at<C>(stage, column, row + 64 * i));
    read_words<1>(of_row[i] + 1, scale_at<C>(stage, column, row + 64 * i + 8));
  }
  const uint32_t tokens = stage + C::STAGE_WEIGHTS + slab * C::TOKEN_SLAB;
#pragma unroll
  for (int j = 0; j < C::TILE_N / 8; ++j) {
    if (j && 8 * j % C::TOKEN_STEP == 0 && 8 * j >= width) return;
    Fragment b[2];
    uint32_t of_token[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if constexpr (IN_RUNS<C>) {
        read_words<4>(b[h], tokens + 8 * j * ROW_BYTES + swizzled(lane / 4, lane % 4 * 2 + h));
      } else {
        load_matrices(b[h], tokens + 8 * j * ROW_BYTES + swizzled(lane % 8, lane / 8 + 4 * h));
      }
    }
    if constexpr (C::FP8_TOKENS) {
      read_words<2>(of_token, scale_at<C>(stage, column, C::WEIGHT_ROWS + 8 * j + lane % 4 * 2));
    }
#pragma unroll
    for (int i = 0; i < S::M_BLOCKS; ++i) {
      float part[4] = {};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        mma<typename C::T, C::FP8_TOKENS>(part, a[i][k], b[k / 2][k % 2 * 2],
                                          b[k / 2][k % 2 * 2 + 1]);
      }
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        float scale = __uint_as_float(of_row[i][r / 2]);
        if constexpr (C::FP8_TOKENS) scale *= __uint_as_float(of_token[r % 2]);
        acc[i][j][r] = fmaf(part[r], scale, acc[i][j][r]);
      }
    }
  }
}

template <class C>
__device__ void multiply_scaled(Accumulators<Share<C>>& acc, Ring<C>& ring, Loader<C>& loader,
                                const Problem& problem, int steps, int width) {
  static_assert(TOKEN_SHARES<C> == 1);
#pragma unroll 1
  do {
    ring.advance();
    loader.copy_weights(ring.spent());
    loader.copy_tokens(ring.spent());
#pragma unroll
    for (int slab = 0; slab < C::SLABS; ++slab) {
      add_scaled_slab<C>(acc, problem, ring.full(), slab, width);
    }
  } while (--steps);
}

}  // namespace portable
