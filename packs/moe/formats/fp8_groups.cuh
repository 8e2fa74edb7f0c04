// E4M3 codes that are not NaN, with a scale in T for each group, of less than 2^8. MXFP8 is this,
// with powers of two. The scales change too often for sums in FP8, so the arithmetic is 16-bit.
#pragma once

#include "formats/layouts/units.cuh"

namespace formats {

// Moved to the low end of T's exponent, a code has its own value over 2^(BIAS - 7), even if it is
// subnormal. The multipliers make up for that.
template <class T, int GROUP> struct Fp8Groups : PlainScales<T, GROUP> {
  using P = Pairs<T>;
  static constexpr int BITS = 8;

  __device__ static uint32_t from_unit(uint32_t word, int j) {
    constexpr int SIZE_AT = P::MANTISSA - 3;
    const uint32_t signs = j % 2 ? word : word << 8;
    const uint32_t sizes = j % 2 ? word >> (8 - SIZE_AT) : word << SIZE_AT;
    return P::template masked<twice(0x7f << SIZE_AT)>(sizes, signs & twice(0x8000));
  }

  __device__ static uint32_t multipliers(const uint32_t (&scales)[2], int group) {
    return P::times(scales[group], P::power_of_two(P::BIAS - 7));
  }
};

template <class T, int GROUP> using fp8_groups = Units<Fp8Groups<T, GROUP>>;

}  // namespace formats
