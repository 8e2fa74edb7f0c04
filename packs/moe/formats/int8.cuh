// Integers from -128 to 127 in two's complement, with a scale in T for each group.
#pragma once

#include "formats/layouts/units.cuh"

namespace formats {

template <class T, int GROUP> struct Int8 : PlainScales<T, GROUP> {
  static constexpr int BITS = 8;

  // In the mantissa of 2^MANTISSA, a code counts in ones. BF16 has room for only seven bits. There
  // the sign lands in the exponent, and makes what is taken off 256 in place of 128.
  __device__ static uint32_t from_unit(uint32_t word, int j) {
    using P = Pairs<T>;
    constexpr uint32_t ONES = P::power_of_two(P::MANTISSA), SIGNS = twice(0x80);
    const uint32_t codes = word >> j % 2 * 8;
    if constexpr (is_bf16<T>) {
      return P::minus(P::template masked<twice(0x7f)>(codes, ONES),
                      P::template masked<SIGNS>(codes, ONES));
    } else {
      return P::minus(P::template masked<twice(0xff)>(codes, ONES | SIGNS), ONES | SIGNS);
    }
  }
};

template <class T, int GROUP> using int8 = Units<Int8<T, GROUP>>;

}  // namespace formats
