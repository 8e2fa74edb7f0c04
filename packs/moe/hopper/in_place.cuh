// Loads weights that are used where they lie, in the checkpoint's layout: 16-bit and FP8.
#pragma once

#include "hopper/pipeline.cuh"

// The map's axes are (k, row, half, group of 8 channels, expert), so that one box interleaves gate
// and up from any of their layouts. Weights with no gate use only (k, row, expert).
__device__ inline void load_weights(const TensorMap& map, const Problem& problem, const Tile& tile,
                                    int k_step, const Ring& ring) {
  constexpr int SHARE = TILE_CHANNELS / CLUSTER;  // the rows of a box
  const bool gated = GEMM1 && problem.gated;
  const auto load = [&]<int BLOCKS>(int share) {
    const int first = share * SHARE, row = tile.channel_tile * TILE_CHANNELS + first;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      const int k = k_step * TILE_K + slab * SLAB_K;
      load_box<BLOCKS>(ring.weights() + slab * WEIGHT_SLAB + first * ROW_BYTES, map, ring.full(),
                       {k, gated ? 0 : row, 0, gated ? row / 16 : 0, tile.expert},
                       l2_policy(problem.stream_weights && !(tile.readers & OTHERS)));
    }
  };
  ring.full().arrive_expecting(STAGE_WEIGHTS);
  if (CLUSTER > 1 && tile.readers & PARTNER) return load.operator()<CLUSTER>(blockIdx.x % CLUSTER);
#pragma unroll
  for (int share = 0; share < CLUSTER; ++share) load.operator()<1>(share);
}
