// Brings FP8's scales into a stage. Each weight row and each token has a scale for every 128 of K.
// Coarser scales are the same with strides of zero.
#pragma once

#include "gemm/tokens.cuh"
#include "hopper/pipeline.cuh"

namespace hopper {

// Copying the weights' scales slows the K loop, so with blocks only each eighth row's is copied.
__device__ inline int scale_row_step(const Problem& problem) {
  return problem.weight_scales.shift ? 8 : 1;
}

// A tile that is not transposed makes do with four: the gate's and the up's for each 128 rows. So
// its variants require a `scale_run` of 64.
constexpr int BLOCK_SCALES = 4;

// THREADS threads copy a tile's scales. Those of the weights come with the last stage alone, if
// they are the same for all of K. If CONVERTS, they pass through registers, to become FP32.
template <class C, int THREADS, bool CONVERTS> class Fp8Scales {
  static_assert(C::SLAB_K == FP8_GROUP);

 public:
  __device__ Fp8Scales(const Problem& problem, const Tensors& tensors, const Tile& tile, int thread)
      : problem_(problem),
        tensors_(tensors),
        thread_(thread),
        factor_(CONVERTS ? factor_of(problem, tensors, tile.expert) : 1.0f) {
#pragma unroll
    for (int pass = 0; pass < WEIGHT_PASSES; ++pass) {
      const int place = pass * THREADS + thread;
      const int row = C::TRANSPOSED                  ? place * scale_row_step(problem)
                      : problem.weight_scales.column ? place / 2 * 128 + place % 2 * 8
                                                     : place;
      weights_[pass] =
          problem.weight_scale_index<C>(tile.expert, tile.channel_tile * C::WEIGHT_ROWS + row);
    }
#pragma unroll
    for (int pass = 0; pass < TOKEN_PASSES; ++pass) {
      const int row = (pass * THREADS + thread) / STEPS;
      tokens_[pass] = row < tile.rows ? token_of<C>(problem, tensors.workspace, tile, row) : 0;
      tokens_[pass] *= problem.token_scales.token;
    }
  }

  // Also arrives on the stage's barrier, for these and the thread's earlier copies.
  __device__ void copy(const Ring<C>& ring, int k_step) const {
    const float* token_scales = at_offset<float>(
        CONVERTS ? or_one(tensors_.token_scales) : tensors_.token_scales,
        problem_.token_scales.offset);
#pragma unroll
    for (int slab = 0; slab < C::SLABS; ++slab) {
      // A slab past the end holds zeros, so any finite scale serves.
      const int column =
          (k_step * C::SLABS + slab) * C::SLAB_K < problem_.depth ? k_step * C::SLABS + slab : 0;
      const unsigned along = column * problem_.weight_scales.column;
      const uint32_t to = ring.scales(slab);
      if (!C::TRANSPOSED && problem_.weight_scales.column) {
        copy_of_weights<BLOCK_SCALES>(to, 1, along);
      } else if (problem_.weight_scales.column || k_step == C::k_steps(problem_) - 1) {
        if (!C::TRANSPOSED || scale_row_step(problem_) == 1) {
          copy_of_weights<C::WEIGHT_ROWS>(to, 1, along);
        } else {
          copy_of_weights<C::WEIGHT_ROWS / 8>(to, 8, along);
        }
      }
      if (k_step % STEPS) continue;
      const int own =
          STEPS == 1 ? column : min(k_step + thread_ % STEPS, C::k_steps(problem_) - 1);
      for_places<STEPS * C::TILE_TOKENS>([&](int place, int pass) {
        copy_word(to + (C::WEIGHT_ROWS + place) * 4,
                  token_scales + (tokens_[pass] + own * problem_.token_scales.column));
      });
    }
    CONVERTS ? ring.full().arrive_after_stores_and_copies()
             : ring.full().arrive_when_copies_land();
  }

 private:
  static constexpr int STEPS = SCALE_STEPS<C>;
  static constexpr int WEIGHT_PASSES = ceil_div(C::WEIGHT_ROWS, THREADS);
  static constexpr int TOKEN_PASSES = ceil_div(STEPS * C::TILE_TOKENS, THREADS);

  template <int COUNT, class Body> __device__ void for_places(Body body) const {
#pragma unroll
    for (int first = 0; first < COUNT; first += THREADS) {
      if (first + THREADS > COUNT && first + thread_ >= COUNT) continue;
      body(first + thread_, first / THREADS);
    }
  }

  template <int COUNT>
  __device__ void copy_of_weights(uint32_t to, int step, unsigned along) const {
    const void* from = CONVERTS ? or_one(tensors_.weight_scales) : tensors_.weight_scales;
    for_places<COUNT>([&](int place, int pass) {
      const unsigned index = weights_[pass] + along;
      if constexpr (CONVERTS) {
        const float scale = load_scale(from, problem_.weight_scales.type, index) * factor_;
        asm volatile("st.shared.f32 [%0], %1;" ::"r"(to + place * step * 4), "f"(scale) : "memory");
      } else {
        copy_word(to + place * step * 4, static_cast<const float*>(from) + index);
      }
    });
  }

  const Problem& problem_;
  const Tensors& tensors_;
  int thread_;
  float factor_;
  unsigned weights_[WEIGHT_PASSES], tokens_[TOKEN_PASSES];
};

__device__ inline float read_scale(uint32_t scales, int index) {
  uint32_t word;
  read_words<1>(&word, scales + index * 4);
  return __uint_as_float(word);
}

__device__ inline void read_scale_pair(float (&pair)[2], uint32_t scales, int index) {
  uint32_t words[2];
  read_words<2>(words, scales + index * 4);
  pair[0] = __uint_as_float(words[0]), pair[1] = __uint_as_float(words[1]);
}

// The tensor cores add FP8 products in about 13 bits, so each 128 of K is summed by itself, and
// then scaled and added in FP32. Meanwhile the SM's other warpgroup has the tensor cores.
__device__ inline void promote(float& sum, float& part, float scale) {
  asm volatile("" : "+f"(part));  // not to be read before the wait
  sum = fmaf(part, scale, sum);
  asm volatile("" : "+f"(sum));  // nor after the next wgmma
}

}  // namespace hopper
