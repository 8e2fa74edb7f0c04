// An expert's row can overflow FP16 although its routing weight brings it back within range. So
// GEMM2 applies a part of the weight before it rounds the row, and the combine applies the rest.
#pragma once

#include "common/numbers.cuh"

template <class T> constexpr bool SPLITS_WEIGHTS = !is_bf16<T>;

// A power of two, so that it costs no precision. It is no larger than the weight or than 1, so a
// stored row overflows only if it would both with the weight and without it.
__device__ inline float early_part(float weight) {
  return fminf(fmaxf(__uint_as_float(__float_as_uint(weight) & 0x7f800000), 0x1p-100f), 1.0f);
}
