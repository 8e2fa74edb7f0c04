// Integers from 0 to 15, with a zero point and a scale in T for each group.
#pragma once

#include "formats/layouts/units.cuh"

namespace formats {

template <class T, int GROUP> struct Int4Zp : PlainScales<T, GROUP> {
  static constexpr bool ZERO_POINTS = true;

  // In the mantissa of 2^MANTISSA, a code and its zero point both count in ones. So their
  // difference is exact, and costs what symmetric INT4 pays to take 8 off.
  __device__ static uint32_t from_unit(uint32_t word, int j, uint32_t zeros, int group) {
    using P = Pairs<T>;
    constexpr uint32_t ONES = P::power_of_two(P::MANTISSA);
    const uint32_t of_rows = __byte_perm(zeros, ONES, group ? 0x5352 : 0x5150);
    return P::minus_one(P::template masked<twice(15)>(word >> 4 * j, ONES), of_rows, j % 2);
  }
};

template <class T, int GROUP> using int4_zp = Units<Int4Zp<T, GROUP>>;

}  // namespace formats
