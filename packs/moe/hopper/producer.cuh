// The warpgroup that fills the stages.
#pragma once

#include "gemm/tokens.cuh"
#include "hopper/fp8_scales.cuh"
#include "hopper/queue.cuh"

namespace hopper {

// The same as Fp8Scales, for any scales that a format keeps apart from its codes.
template <class C, int THREADS> class FormatScales {
 public:
  __device__ FormatScales(const Problem& problem, const Tensors& tensors, const Tile& tile,
                          int thread)
      : copier_(problem, tensors, tile, thread) {}

  __device__ void copy(const Ring<C>& ring, int k_step) const {
    copier_.copy(ring.weights(), k_step);
    ring.full().arrive_when_copies_land();
  }

 private:
  typename C::Format::template ScaleCopier<C, THREADS> copier_;
};

// The same for W4A8, where each token has one scale. They come with the last stage.
template <class C, int THREADS> class RowScales {
 public:
  __device__ RowScales(const Problem& problem, const Tensors& tensors, const Tile& tile, int thread)
      : problem_(problem), tensors_(tensors), thread_(thread) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int row = pass * THREADS + thread;
      tokens_[pass] = row < tile.rows ? token_of<C>(problem, tensors.workspace, tile, row) : 0;
    }
  }

  __device__ void copy(const Ring<C>& ring, int k_step) const {
    if (k_step == C::k_steps(problem_) - 1) {
      const float* scales = at_offset<float>(tensors_.token_scales, problem_.token_scales.offset);
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        if (const int row = pass * THREADS + thread_; row < C::TILE_TOKENS) {
          copy_word(ring.scales(0) + (C::WEIGHT_ROWS + row) * 4, scales + tokens_[pass]);
        }
      }
    }
    ring.full().arrive_when_copies_land();
  }

 private:
  static constexpr int PASSES = ceil_div(C::TILE_TOKENS, THREADS);

  const Problem& problem_;
  const Tensors& tensors_;
  int thread_;
  unsigned tokens_[PASSES];
};

// Calls `body<Scales>()` with the class by which THREADS threads bring this problem's scales.
template <class C, int THREADS, class Body>
__device__ void with_scales(const Problem& problem, const Tensors& tensors, Body body) {
  if constexpr (!C::FP8_TOKENS) {
    body.template operator()<FormatScales<C, THREADS>>();
  } else if constexpr (W4A8<C>) {
    body.template operator()<RowScales<C, THREADS>>();
  } else if (converts_scales(problem, tensors) || !tensors.token_scales) {
    body.template operator()<Fp8Scales<C, THREADS, true>>();
  } else {
    body.template operator()<Fp8Scales<C, THREADS, false>>();
  }
}

// Unless the kernel GATHERS, they are the last two warps.
template <class C>
constexpr int SCALE_THREADS = C::FP8_TOKENS || C::Format::SCALES_APART ? 64 : 0;

template <class C>
constexpr int PRODUCER_ARRIVALS = C::GATHERS ? 1 + WARPGROUP : 2 + SCALE_THREADS<C>;

template <class C>
__device__ void load_weights(const CUtensorMap& map, const Problem& problem, const Tile& tile,
                             int k_step, const Ring<C>& ring) {
  C::Format::template load_tile<C>({map, problem, tile, k_step, ring.weights(), ring.full()});
}

// If the kernel GATHERS. Every thread copies tokens, and one of them also asks TMA for the weights.
template <class C>
__device__ void produce(const CUtensorMap& weights, const void* tokens, const Problem& problem,
                        const Tensors& tensors, Ring<C> ring) {
  const int thread = threadIdx.x % WARPGROUP;
  const bool last_warp = __shfl_sync(ALL_LANES, thread / 32, 0) == 3;
  with_scales<C, WARPGROUP>(problem, tensors, [&]<class Scales>() {
    Queue<C> queue(problem, tensors.workspace);
    for (Tile tile; queue.next(tile, last_warp);) {
      const auto gather =
          gather_tokens<C, WARPGROUP>(tokens, problem, tensors.workspace, tile, thread);
      const Scales scales(problem, tensors, tile, thread);
      for (int step = 0; step < C::k_steps(problem); ++step, ring.advance()) {
        ring.wait_until_empty();
        if (last_warp && elect_one()) load_weights(weights, problem, tile, step, ring);
        gather.copy(ring.tokens(), step, problem.depth);
        scales.copy(ring, step);
      }
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

template <class C>
__device__ void produce_scales(const Problem& problem, const Tensors& tensors, Ring<C> ring) {
  with_scales<C, 64>(problem, tensors, [&]<class Scales>() {
    Queue<C> queue(problem, tensors.workspace);
    FinishedRows finished(problem, tensors.workspace, C::FP8_TOKENS);
    for (Tile tile; queue.next(tile);) {
      const Scales scales(problem, tensors, tile, threadIdx.x % 64);
      finished.wait_for(tile);
      for (int step = 0; step < C::k_steps(problem); ++step, ring.advance()) {
        ring.wait_until_empty();
        scales.copy(ring, step);
      }
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Otherwise two warps load. In GEMM2 only the one with the tokens waits for GEMM1, so weights
// arrive meanwhile.
template <class C>
__device__ void produce(const CUtensorMap& weights, const CUtensorMap& tokens,
                        const Problem& problem, const Tensors& tensors, Ring<C> ring) {
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x % WARPGROUP / 32, 0);
  if (SCALE_THREADS<C> && warp > 1) return produce_scales(problem, tensors, ring);
  if (warp > 1) return;
  if (warp == 1) prefetch(tokens);
  Queue<C> queue(problem, tensors.workspace);
  FinishedRows finished(problem, tensors.workspace, warp == 1);
  for (Tile tile; queue.next(tile, warp == 0);) {
    finished.wait_for(tile);
    const int boxes = ceil_div(tile.rows, C::TOKEN_STEP);
    for (int step = 0; step < C::k_steps(problem); ++step, ring.advance()) {
      ring.wait_until_empty();
      if (!elect_one()) continue;
      if (warp == 0) {
        load_weights(weights, problem, tile, step, ring);
        continue;
      }
      ring.full().arrive_expecting(C::SLABS * boxes * C::TOKEN_STEP * ROW_BYTES);
#pragma unroll 1
      for (int row = 0; row < tile.rows; row += C::TOKEN_STEP) {
#pragma unroll
        for (int slab = 0; slab < C::SLABS; ++slab) {
          load_box(ring.tokens() + slab * C::TOKEN_SLAB + row * ROW_BYTES, tokens, ring.full(),
                   step * C::TILE_K + slab * C::SLAB_K, tile.first_row + row);
        }
      }
    }
  }
  wait_for_previous_kernel();  // even with no tiles, or the next kernel could overtake that one
}

}  // namespace hopper
