// The weight formats of four bits. They stay so in memory, and are decoded in registers.
#pragma once

#include "gemm/decode.cuh"
#include "hopper/pipeline.cuh"
#include "hopper/wgmma.cuh"

static_assert(TRANSPOSED && CLUSTER == 1, "only wgmma's A operand can come from registers");

// The map's axes are (128 bytes, their place along K, 64 rows, none, expert). Past the ends it
// gives zeros, which decode to zeros.
__device__ inline void load_weights(const TensorMap& map, const Problem& problem, const Tile& tile,
                                    int k_step, const Ring& ring) {
  ring.full().arrive_expecting(TILE_CHANNELS / 64 * SLABS * UNIT_BYTES);
  load_box<1>(ring.weights(), map, ring.full(),
              {0, k_step * (SLABS * UNIT_BYTES / ROW_BYTES),
               tile.channel_tile * (TILE_CHANNELS / 64), 0, tile.expert},
              l2_policy(problem.stream_weights && !(tile.readers & OTHERS)));
}

// Each unit is decoded while the wgmmas of the one before it run.
template <int N>
__device__ void multiply(Accumulators& acc, Ring& ring, const Problem& problem, int m) {
  const int k_steps = problem.k_steps();
  int step = 0;
#pragma unroll 1
  do {
    ring.wait_until_full();
    if (GEMM1) fence_async_proxy();
    const uint32_t units = ring.weights() + m / 64 * SLABS * UNIT_BYTES;
    const uint64_t b = operand_at(ring.tokens());
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
#pragma unroll
      for (int i = 0; i < M_BLOCKS; ++i) {
        const Unit unit(units + (i * SLABS + slab) * UNIT_BYTES);
        Fragment a[4];
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          unit.decode(k, a[k]);
          asm volatile("" : "+r"(a[k][0]), "+r"(a[k][1]), "+r"(a[k][2]), "+r"(a[k][3]));
        }
        wgmma_begin();
#pragma unroll
        for (int k = 0; k < 4; ++k) {
          Wgmma<N>::template run<T>(acc[i], a[k], b + slab * TOKEN_SLAB / 16 + k * 2,
                                    slab + k > 0 ? 1 : step);
        }
        wgmma_commit();
        if (slab * M_BLOCKS + i + 1 < SLABS * M_BLOCKS) wgmma_wait<1>();
      }
    }
    wgmma_wait<0>();
    ring.release();
    ring.advance();
  } while (++step < k_steps);
  pin<N>(acc);
}
