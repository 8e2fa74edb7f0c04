// Integers from -8 to 7, with a scale in T for each group. A unit holds the values plus 8, and rows
// hold them in two's complement.
#pragma once

#include "formats/layouts/four_bit_rows.cuh"
#include "formats/layouts/units.cuh"

namespace formats {

template <class T, int GROUP> struct Int4 : PlainScales<T, GROUP> {
  __device__ static uint32_t from_unit(uint32_t word, int j) { return values(word >> 4 * j, 0); }
  __device__ static uint32_t from_byte(uint32_t byte) { return values(byte * 0x1001, 8); }
  __device__ static uint32_t checked(uint32_t word) { return word; }

 private:
  using P = Pairs<T>;

  // Of the low four bits of each half. In the mantissa of 2^MANTISSA, a code counts in ones.
  __device__ static uint32_t values(uint32_t codes, uint32_t flip) {
    constexpr uint32_t ONES = P::power_of_two(P::MANTISSA);
    const uint32_t biased = P::template masked<twice(15)>(codes, ONES | twice(flip));
    return P::minus(biased, ONES | twice(8));
  }
};

template <class T, int GROUP> using int4 = Units<Int4<T, GROUP>>;
template <class T, int GROUP> using int4_rows = FourBitRows<Int4<T, GROUP>>;

}  // namespace formats
