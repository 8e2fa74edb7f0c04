// Finds the operands of a warp's steps.
#pragma once

#include "direct/stage.cuh"

constexpr int WARPS = VARIANT_WARPS;  // they take a block's steps in turn

// Where a step's operands lie, and where its sums go.
struct Place {
  unsigned weights, token;  // offsets in 16-byte chunks, which reaches 64 GiB
  int depth;                // the K that is left from here
  int strip;
  unsigned scales[2];  // indices, for the strip's rows 0 and 8
  int output;
  int fixed_scale;  // an index; in the first product the experts share one
  float weight;
};

// A warp's steps. Working out a place costs more than a step, so each lane works out one.
class Places {
 public:
  __device__ Places(const Share& share, const Problem& problem, int warp)
      : share_(share), problem_(problem), warp_(warp) {}

  __device__ int count() const { return ceil_div(share_.steps() - warp_, WARPS); }

  // The whole warp calls this, for each index in turn.
  __device__ Place at(unsigned index) {
    if (index % 32 == 0) work_out(warp_ + (index + threadIdx.x % 32) * WARPS);
    const auto get = [&](auto value) { return __shfl_sync(ALL_LANES, value, index); };
    return {get(own_.weights), get(own_.token), get(own_.depth), get(own_.strip),
            {ROW_SCALES ? get(own_.scales[0]) : 0, ROW_SCALES ? get(own_.scales[1]) : 0},
            get(own_.output), FP8_TOKENS && !GEMM1 ? get(own_.fixed_scale) : 0, get(own_.weight)};
  }

 private:
  __device__ void work_out(int index) {
    const auto [slot, strip, k_step, output] = share_.step(min(index, share_.steps() - 1));
    const WeightRow row =
        FOUR_BIT ? WeightRow{strip / 4, 0} : weight_row(strip * STRIP, problem_.gated);
    const int k = k_step * TILE_K, along = k_step * problem_.weight_scales.column;
    const auto chunks = [](int64_t bytes) { return unsigned(bytes >> 4); };
    own_ = {chunks(problem_.weight_strides.of(slot.expert, row)) + k_step * (STEP_BYTES / 16),
            chunks((GEMM1 ? slot.token : slot.index) * problem_.token_stride) + k / 8,
            problem_.depth - k,
            strip,
            {problem_.weight_scale_index(slot.expert, strip * STRIP) + along,
             problem_.weight_scale_index(slot.expert, strip * STRIP + 8) + along},
            output,
            slot.expert,
            slot.weight};
  }

  const Share& share_;
  const Problem& problem_;
  int warp_;
  Place own_{};
};
