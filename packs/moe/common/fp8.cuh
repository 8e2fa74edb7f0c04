// Quantizes activations to E4M3, with one scale for each 128 channels of a token.
#pragma once

#include "common/numbers.cuh"
#include "common/ptx.cuh"

constexpr int FP8_GROUP = 128;
constexpr int GROUP_LANES = FP8_GROUP / 8;  // each holds eight channels

// A token is quantized once for all its experts, so they share the largest of their static scales.
// The whole warp calls this. It gives 0 if there are none.
__device__ inline float largest_scale(const void* scales, FloatType type, int experts) {
  if (!scales) return 0;
  float largest = 0;
#pragma unroll 1
  for (int first = 0; first < experts; first += 32) {  // with no branch that could split the warp
    const int expert = min(first + int(threadIdx.x % 32), experts - 1);
    largest = at_least(largest, load_float(scales, type, expert));
  }
  return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(largest)));
}

// Quantizes a group whose values lie in LANES neighbouring lanes. `quantize_groups` on the host
// gives the same bits.
template <int LANES> class GroupQuantizer {
 public:
  // The whole warp calls this. `largest` is of this lane's sizes, and `fixed_scale` is 0 unless
  // the scale is static.
  __device__ GroupQuantizer(float largest, float fixed_scale) {
    largest = fmaxf(largest, 0x1p-100f);  // so that a group of zeros has a scale with an inverse
    if constexpr (LANES == 32) {
      largest = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(largest)));
    } else {
#pragma unroll
      for (int lanes = 1; lanes < LANES; lanes *= 2) {
        largest = fmaxf(largest, __shfl_xor_sync(ALL_LANES, largest, lanes));
      }
    }
    scale_ = fixed_scale ? fixed_scale : largest * (1.0f / 448);
    inverse_ = inverse(scale_);
  }

  __device__ float scale() const { return scale_; }

  __device__ uint32_t codes(float a, float b, float c, float d) const {
    uint32_t four = 0;
#if __CUDA_ARCH__ < 890
    __trap();  // no GEMM for such a GPU takes FP8, and 8.9 has its own build of what quantizes
#else
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(four)
        : "f"(a * inverse_), "f"(b * inverse_), "f"(c * inverse_), "f"(d * inverse_));
#endif
    return four;
  }

 private:
  float scale_, inverse_;
};

struct Fp8Chunk {
  uint2 codes;
  float scale;
};

// The whole warp calls this, for two groups.
__device__ inline Fp8Chunk quantize_chunk(const Chunk& chunk, float fixed_scale) {
  const auto& v = chunk.values;
  float largest = 0;
#pragma unroll
  for (float value : v) largest = fmaxf(largest, fabsf(value));
  const GroupQuantizer<GROUP_LANES> group(largest, fixed_scale);
  return {{group.codes(v[0], v[1], v[2], v[3]), group.codes(v[4], v[5], v[6], v[7])},
          group.scale()};
}
