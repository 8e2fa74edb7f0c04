// Finds the operands of a warp's steps.
#pragma once

#include "direct/share.cuh"
#include "formats/format.cuh"

namespace direct {

// Where a step's operands lie, and where its sums go.
struct Place {
  StripStep weights;
  unsigned token;      // an offset in chunks
  unsigned scales[2];  // indices, for the strip's rows 0 and 8
  int output;
  float weight;
};

// A warp's steps. Working out a place costs more than a step, so each lane works out one.
template <class C> class Places {
 public:
  __device__ Places(const Share<C>& share, const Problem& problem, const Tensors& tensors, int warp)
      : share_(share), problem_(problem), tensors_(tensors), warp_(warp) {}

  __device__ int count() const { return ceil_div(share_.steps() - warp_, C::WARPS); }

  // The whole warp calls this, for each index in turn.
  __device__ Place at(unsigned index) {
    constexpr bool EXPERT = C::Format::SCALES_APART || (C::FP8_TOKENS && !C::GEMM1);
    if (index % 32 == 0) work_out(warp_ + (index + threadIdx.x % 32) * C::WARPS);
    const auto get = [&](auto value) { return __shfl_sync(ALL_LANES, value, index); };
    const StripStep& step = own_.weights;
    return {{get(step.start), get(step.depth), get(step.strip), EXPERT ? get(step.expert) : 0},
            get(own_.token),
            {C::ROW_SCALES ? get(own_.scales[0]) : 0, C::ROW_SCALES ? get(own_.scales[1]) : 0},
            get(own_.output),
            get(own_.weight)};
  }

 private:
  __device__ void work_out(int index) {
    const auto [slot, strip, k_step, output] = share_.step(min(index, share_.steps() - 1));
    const int k = k_step * C::TILE_K, along = k_step * problem_.weight_scales.column;
    own_ = {{C::StripCopier::start(problem_, slot.expert, strip, k_step), problem_.depth - k, strip,
             slot.expert},
            chunks((C::GEMM1 ? slot.token : slot.index) * problem_.token_stride) + k / 8,
            {problem_.weight_scale_index<C>(slot.expert, strip * STRIP) + along,
             problem_.weight_scale_index<C>(slot.expert, strip * STRIP + 8) + along},
            output,
            slot.weight};
    if (C::ROW_SCALES && !C::PLAIN_SCALES && has_factors(tensors_)) {
      own_.weight *= factor_of(problem_, tensors_, slot.expert);
    }
  }

  const Share<C>& share_;
  const Problem& problem_;
  const Tensors& tensors_;
  int warp_;
  Place own_{};
};

}  // namespace direct
