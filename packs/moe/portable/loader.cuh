// Copies a tile into stages, one step along K at a time. Steps past the end of K give zeros.
#pragma once

#include "gemm/tokens.cuh"
#include "portable/block.cuh"

namespace portable {

// A thread copies the FP8 scales of one weight row, and of one token.
template <class C> class StepScales {
  static_assert(C::WEIGHT_ROWS <= THREADS<C> && C::TILE_TOKENS <= THREADS<C>);
  static_assert(C::TILE_K % FP8_GROUP == 0);

 public:
  __device__ StepScales(const Problem& problem, const Tensors& tensors, const Tile& tile,
                        int thread)
      : problem_(problem),
        tensors_(tensors),
        factor_(factor_of(problem, tensors, tile.expert)),
        of_row_(problem.weight_scale_index<C>(tile.expert,
                                              tile.channel_tile * C::WEIGHT_ROWS + thread)) {
    const bool live = C::FP8_TOKENS && thread < tile.rows;
    of_token_ = live ? token_of<C>(problem, tensors.workspace, tile, thread) : 0;
    of_token_ *= problem.token_scales.token;
  }

  __device__ void copy(uint32_t stage, int k_step) const {
    const WeightScales& rows = problem_.weight_scales;
    if (converts_scales(problem_, tensors_)) {
      for_columns<C::WEIGHT_ROWS>(stage, k_step, [&](uint32_t to, int column) {
        const unsigned index = of_row_ + column * rows.column;
        const float scale = load_scale(or_one(tensors_.weight_scales), rows.type, index) * factor_;
        asm volatile("st.shared.f32 [%0], %1;" ::"r"(to), "f"(scale) : "memory");
      });
      __syncwarp();
    } else {
      for_columns<C::WEIGHT_ROWS>(stage, k_step, [&](uint32_t to, int column) {
        const unsigned index = of_row_ + column * rows.column;
        copy_word(to, static_cast<const float*>(tensors_.weight_scales) + index);
      });
    }
    if constexpr (C::FP8_TOKENS) {
      const TokenScales& tokens = problem_.token_scales;
      const float* scales = at_offset<float>(or_one(tensors_.token_scales), tokens.offset);
      for_columns<C::TILE_TOKENS>(stage, k_step, [&](uint32_t to, int column) {
        copy_word(to + C::WEIGHT_ROWS * 4, scales + (of_token_ + column * tokens.column));
      });
    }
  }

 private:
  // For the first COUNT threads. Past the end of K the codes are zeros, so any finite scale serves.
  template <int COUNT, class Body>
  __device__ void for_columns(uint32_t stage, int k_step, Body body) const {
    if (COUNT < THREADS<C> && threadIdx.x >= COUNT) return;
#pragma unroll
    for (int c = 0; c < SCALE_COLUMNS<C>; ++c) {
      const int column = k_step * SCALE_COLUMNS<C> + c;
      body(scale_at<C>(stage, c, threadIdx.x), column * FP8_GROUP < problem_.depth ? column : 0);
    }
  }

  const Problem& problem_;
  const Tensors& tensors_;
  float factor_;
  unsigned of_row_, of_token_;
};

// A step's copies come in two calls, so that MMAs can go between them.
template <class C> class Loader {
  using Format = typename C::Format;

 public:
  __device__ Loader(const void* weights, const void* tokens, const Problem& problem,
                    const Tensors& tensors, const Tile& tile, int first_step)
      : problem_(problem),
        tokens_(
            gather_tokens<C, THREADS<C>>(tokens, problem, tensors.workspace, tile, threadIdx.x)),
        codes_(at_offset<char>(weights, tile.expert * problem.weight_strides.expert), problem,
               tile),
        scales_(problem, tensors, tile, threadIdx.x),
        step_(first_step) {}

  __device__ void copy_weights(uint32_t stage) const {
    codes_.copy(stage, step_);
    scales_.copy(stage, step_);
  }

  // This ends the step.
  __device__ void copy_tokens(uint32_t stage) {
    tokens_.template copy</*AHEAD=*/true>(stage + C::STAGE_WEIGHTS, step_++, problem_.depth);
    commit_copies();
  }

 private:
  const Problem& problem_;
  Gather<C::TILE_TOKENS, C::TILE_K, 8 * C::TOKEN_BYTES, THREADS<C>> tokens_;
  typename Format::template TileCopier<C, THREADS<C>> codes_;
  std::conditional_t<SCALED<C>, StepScales<C>, typename Format::template ScaleCopier<C, THREADS<C>>>
      scales_;
  int step_;
};

}  // namespace portable
