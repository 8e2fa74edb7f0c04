// Finds the operands of a warp's steps.
#pragma once

#include "direct/share.cuh"
#include "direct/slots.cuh"
#include "formats/format.cuh"

namespace direct {

// Where a step's operands lie, and where its sums go.
struct Place {
  StripStep weights;
  unsigned token;      // an offset in chunks
  unsigned scales[2];  // indices, for the strip's rows 0 and 8
  int output;
  float weight, input_scale;
};

// All of a place that needs only the number of slots, and so can be worked out during the routing.
// It is as if the step were the first expert's and the first token's.
struct alignas(16) Outline {
  unsigned start;
  int depth, slot, output, strip;
  unsigned scales[2];
};

template <class C>
__device__ Outline outline_of(int index, const Share<C>& share, const Problem& problem) {
  const auto [slot, strip, k_step, output] = share.step(min(index, share.steps() - 1));
  const int along = k_step * problem.weight_scales.column;
  const auto scale = [&](int row) {
    return C::ROW_SCALES ? problem.weight_scale_index<C>(0, strip * STRIP + row) + along : 0;
  };
  const unsigned start = C::StripCopier::start(problem, strip, k_step);
  return {start, problem.depth - k_step * C::TILE_K, slot, output, strip, {scale(0), scale(8)}};
}

// The places of up to 32 of a warp's steps. Working one out costs more than a step, so each lane
// works out one.
template <class C> class Places {
 public:
  __device__ Places(const Problem& problem, const Tensors& tensors, const Slot* local)
      : problem_(problem), tensors_(tensors), local_(local) {}

  __device__ void take(const Outline& outline) {
    const Slot slot = local_[outline.slot];
    const unsigned start = outline.start + slot.expert * chunks(problem_.weight_strides.expert);
    const unsigned scales = slot.expert * problem_.weight_scales.expert;
    own_ = {{start, outline.depth, outline.strip, slot.expert},
            (C::GEMM1 ? slot.token : slot.index) * chunks(problem_.token_stride) +
                unsigned(problem_.depth - outline.depth) / 8,
            {outline.scales[0] + scales, outline.scales[1] + scales},
            outline.output + (C::GEMM1 ? 0 : slot.token),
            slot.weight};
    if (C::ROW_SCALES && has_factors(tensors_)) {
      own_.weight *= factor_of(problem_, tensors_, slot.expert);
    }
    if (OWN_INPUT_SCALES) own_.input_scale = input_scale_of(problem_, tensors_, slot.expert);
  }

  // The whole warp calls this.
  __device__ Place at(unsigned lane) const {
    const auto get = [&](auto value, bool needed = true) {
      return needed ? __shfl_sync(ALL_LANES, value, lane) : 0;
    };
    constexpr bool APART = C::Format::SCALES_APART;
    const StripStep& step = own_.weights;
    return {{get(step.start), get(step.depth), get(step.strip), get(step.expert, APART)},
            get(own_.token),
            {get(own_.scales[0], C::ROW_SCALES), get(own_.scales[1], C::ROW_SCALES)},
            get(own_.output),
            get(own_.weight),
            get(own_.input_scale, OWN_INPUT_SCALES)};
  }

 private:
  static constexpr bool OWN_INPUT_SCALES = C::FP8_TOKENS && !C::GEMM1;

  const Problem& problem_;
  const Tensors& tensors_;
  const Slot* local_;
  Place own_{};
};

}  // namespace direct
