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

  // Up to 15, a byte counts in steps of 2^-9 as E4M3, through the subnormals and past them. So a
  // code of 8 or more becomes its distance from 8, and a smaller one its distance from 128 + 8.
  static constexpr float FP8_GAIN = 512;
  __device__ static uint32_t to_fp8(uint32_t word, bool high) {
    const uint32_t from = P::template masked<0x80808080>(high ? word : word << 4, 0x88888888);
    return __vabsdiffu4((high ? word >> 4 : word) & 0x0f0f0f0f, from);
  }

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
