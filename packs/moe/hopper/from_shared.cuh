// Multiplies a tile whose weights wgmma reads as they lie in the stage.
#pragma once

#include "hopper/pipeline.cuh"
#include "hopper/wgmma.cuh"

namespace hopper {

// Each step waits for its own wgmmas and so frees its stage at once; the SM's other warpgroup fills
// the gap.
template <class C, int N>
__device__ void multiply_from_shared(Accumulators<C>& acc, Ring<C>& ring, const Problem& problem,
                                     int m) {
  const int k_steps = C::k_steps(problem);
  constexpr int A_SLAB = C::TRANSPOSED ? C::WEIGHT_SLAB : C::TOKEN_SLAB;
  constexpr int B_SLAB = C::TRANSPOSED ? C::TOKEN_SLAB : C::WEIGHT_SLAB;
  int step = 0;
#pragma unroll 1
  do {  // a path around the loop would make ptxas copy the accumulators, and serialize
    ring.open();
    const uint64_t a =
        operand_at((C::TRANSPOSED ? ring.weights() : ring.tokens()) + m * ROW_BYTES);
    const uint64_t b = operand_at(C::TRANSPOSED ? ring.tokens() : ring.weights());
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < C::SLABS * 4; ++k) {
#pragma unroll
      for (int i = 0; i < C::M_BLOCKS; ++i) {
        Wgmma<N>::template run<typename C::T>(
            acc[i], a + (k / 4 * A_SLAB + i * 64 * ROW_BYTES) / 16 + k % 4 * 2,
            b + k / 4 * B_SLAB / 16 + k % 4 * 2, k > 0 ? 1 : step);
      }
    }
    wgmma_commit();
    wgmma_wait<0>();
    ring.release();
    ring.advance();
  } while (++step < k_steps);
  pin<C, N>(acc);  // no use of them may move before the wait
}

}  // namespace hopper
