// Brings FP8's scales into a stage. Each weight row and each token has a scale for every 128 of K.
// Coarser scales are the same with strides of zero.
#pragma once

#include "gemm/gather.cuh"
#include "hopper/pipeline.cuh"

static_assert(SLAB_K == FP8_GROUP);

// Copying the weights' scales slows the K loop, so with blocks only each eighth row's is copied.
__device__ inline int scale_row_step(const Problem& problem) {
  return problem.weight_scales.shift ? 8 : 1;
}

// A tile that is not transposed makes do with four: the gate's and the up's for each 128 rows. So
// its variants require a `scale_run` of 64.
constexpr int BLOCK_SCALES = 4;

// THREADS threads copy a tile's scales. Those of the weights come with the last stage alone, if
// they are the same for all of K.
template <int THREADS> class ScaleLoader {
 public:
  __device__ ScaleLoader(const Problem& problem, const Tensors& tensors, const Tile& tile,
                         int thread)
      : problem_(problem), tensors_(tensors), thread_(thread) {
#pragma unroll
    for (int pass = 0; pass < WEIGHT_PASSES; ++pass) {
      const int place = pass * THREADS + thread;
      const int row = TRANSPOSED                     ? place * scale_row_step(problem)
                      : problem.weight_scales.column ? place / 2 * 128 + place % 2 * 8
                                                     : place;
      weights_[pass] =
          problem.weight_scale_index(tile.expert, tile.channel_tile * TILE_CHANNELS + row);
    }
#pragma unroll
    for (int pass = 0; pass < TOKEN_PASSES; ++pass) {
      const int row = (pass * THREADS + thread) / SCALE_STEPS;
      tokens_[pass] = row < tile.rows ? token_of(problem, tensors.workspace, tile, row) : 0;
      tokens_[pass] *= problem.token_scales.token;
    }
  }

  __device__ void copy(const Ring& ring, int k_step) const {
    const float* token_scales =
        at_offset<float>(tensors_.token_scales, problem_.token_scales.offset);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      // A slab past the end holds zeros, so any finite scale serves.
      const int column =
          (k_step * SLABS + slab) * SLAB_K < problem_.depth ? k_step * SLABS + slab : 0;
      const unsigned along = column * problem_.weight_scales.column;
      const uint32_t to = ring.scales(slab);
      if (!TRANSPOSED && problem_.weight_scales.column) {
        copy_column<BLOCK_SCALES>(to, 1, tensors_.weight_scales, weights_, along);
      } else if (problem_.weight_scales.column || k_step == problem_.k_steps() - 1) {
        if (!TRANSPOSED || scale_row_step(problem_) == 1) {
          copy_column<TILE_CHANNELS>(to, 1, tensors_.weight_scales, weights_, along);
        } else {
          copy_column<TILE_CHANNELS / 8>(to, 8, tensors_.weight_scales, weights_, along);
        }
      }
      if (k_step % SCALE_STEPS) continue;
      const int own =
          SCALE_STEPS == 1 ? column : min(k_step + thread_ % SCALE_STEPS, problem_.k_steps() - 1);
      copy_column<SCALE_STEPS * TILE_TOKENS>(to + TILE_CHANNELS * 4, 1, token_scales, tokens_,
                                             own * problem_.token_scales.column);
    }
  }

 private:
  static constexpr int WEIGHT_PASSES = ceil_div(TILE_CHANNELS, THREADS);
  static constexpr int TOKEN_PASSES = ceil_div(SCALE_STEPS * TILE_TOKENS, THREADS);

  template <int COUNT>
  __device__ void copy_column(uint32_t to, int step, const float* from, const unsigned* starts,
                              unsigned along) const {
#pragma unroll
    for (int first = 0; first < COUNT; first += THREADS) {
      if (first + THREADS > COUNT && first + thread_ >= COUNT) continue;
      copy_word(to + (first + thread_) * step * 4, from + (starts[first / THREADS] + along));
    }
  }

  const Problem& problem_;
  const Tensors& tensors_;
  int thread_;
  unsigned weights_[WEIGHT_PASSES], tokens_[TOKEN_PASSES];
};

// Volatile, so that they stay ahead of need: beside wgmma, each read of shared memory waits long.
__device__ inline float read_scale(uint32_t scales, int index) {
  float scale;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(scale) : "r"(scales + index * 4));
  return scale;
}

__device__ inline void read_scale_pair(float (&pair)[2], uint32_t scales, int index) {
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(pair[0]), "=f"(pair[1])
               : "r"(scales + index * 4));
}

// The tensor cores add FP8 products in about 13 bits, so each 128 of K is summed by itself, and
// then scaled and added in FP32. Meanwhile the SM's other warpgroup has the tensor cores.
__device__ inline void promote(float& sum, float& part, float scale) {
  asm volatile("" : "+f"(part));  // not to be read before the wait
  sum = fmaf(part, scale, sum);
  asm volatile("" : "+f"(sum));  // nor after the next wgmma
}
