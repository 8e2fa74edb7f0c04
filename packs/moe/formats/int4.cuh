// Integers from -8 to 7, with a scale in T for each group. A unit holds the values plus 8, and rows
// hold them in two's complement.
#pragma once

#include "formats/layouts/four_bit_rows.cuh"
#include "formats/layouts/units.cuh"

namespace formats {

template <class Type, int SCALE_GROUP> struct Int4 {
  using T = Type;
  static constexpr int GROUP = SCALE_GROUP, SCALE_BYTES = 2;
  static constexpr Scaling SCALING = Scaling::none;
  static constexpr float GAIN = 1;

  __device__ static uint32_t from_unit(uint32_t word, int j) { return values(word >> 4 * j, 0); }
  __device__ static uint32_t from_byte(uint32_t byte) { return values(byte * 0x1001, 8); }
  __device__ static uint32_t checked(uint32_t word) { return word; }
  __device__ static void finish(Fragment (&)[4], const uint32_t (&)[2]) {}

  __device__ static uint32_t multipliers(const uint32_t (&scales)[2], int group) {
    return scales[group];
  }

 private:
  using P = Pairs<T>;

  // Of the low four bits of each half. In the mantissa of 2^MANTISSA, a code counts in ones.
  __device__ static uint32_t values(uint32_t codes, uint32_t flip) {
    constexpr uint32_t ONES = P::power_of_two(P::MANTISSA);
    uint32_t biased;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;"  // (a & b) ^ c
        : "=r"(biased)
        : "r"(codes), "n"(twice(15)), "r"(ONES | twice(flip)));
    return P::minus(biased, ONES | twice(8));
  }
};

template <class T, int GROUP> using int4 = Units<Int4<T, GROUP>>;
template <class T, int GROUP> using int4_rows = FourBitRows<Int4<T, GROUP>>;

}  // namespace formats
