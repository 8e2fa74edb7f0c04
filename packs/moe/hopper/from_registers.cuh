// Multiplies a tile whose weights the format decodes in registers.
#pragma once

#include "hopper/pipeline.cuh"
#include "hopper/wgmma.cuh"

namespace hopper {

// Each 64 rows of a slab are decoded while the wgmmas of those before them run.
template <class C, int N>
__device__ void multiply_from_registers(Accumulators<C>& acc, Ring<C>& ring, const Problem& problem,
                                        int m) {
  static_assert(C::TRANSPOSED, "only wgmma's A operand can come from registers");
  const int k_steps = C::k_steps(problem);
  int step = 0;
#pragma unroll 1
  do {
    ring.wait_until_full();
    if (C::GEMM1) fence_async_proxy();
    const uint64_t b = operand_at(ring.tokens());
#pragma unroll
    for (int slab = 0; slab < C::SLABS; ++slab) {
#pragma unroll
      for (int i = 0; i < C::M_BLOCKS; ++i) {
        Fragment a[4];
        C::Format::template decode<C>(a, problem, ring.weights(), m / 64 + i, slab);
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          asm volatile("" : "+r"(a[k][0]), "+r"(a[k][1]), "+r"(a[k][2]), "+r"(a[k][3]));
        }
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          Wgmma<N>::template run<typename C::T>(
              acc[i], a[k], b + slab * C::TOKEN_SLAB / 16 + k * 2, slab + k > 0 ? 1 : step);
        }
        wgmma_commit();
        if (slab * C::M_BLOCKS + i + 1 < C::SLABS * C::M_BLOCKS) wgmma_wait<1>();
      }
    }
    wgmma_wait<0>();
    ring.release();
    ring.advance();
  } while (++step < k_steps);
  pin<C, N>(acc);
}

}  // namespace hopper
