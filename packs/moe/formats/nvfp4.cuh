// E2M1 codes with an E4M3 scale for each 16, and global scales that are applied to the sums.
#pragma once

#include "formats/layouts/four_bit_rows.cuh"
#include "formats/layouts/units.cuh"

namespace formats {

template <class T, int SCALE_GROUP> struct Nvfp4 : E2m1<T> {
  using P = Pairs<T>;
  static constexpr int GROUP = SCALE_GROUP;
  static constexpr Scaling SCALING = Scaling::rows;
  static constexpr float GAIN = 128;

  // A negative scale overflows below. This makes NaN look like one.
  __device__ static uint32_t checked(uint32_t word) {
    return word | (word + 0x01010101) & 0x80808080;
  }

  __device__ static uint32_t multipliers(const uint32_t (&scales)[2], int group) {
    const uint32_t small = Nvfp4::spread(scales, group) << (P::MANTISSA - 3);
    if constexpr (!is_bf16<T>) return P::times(small, P::power_of_two(15));
    return P::times(P::times(small, P::power_of_two(120)), P::power_of_two(119));
  }
};

template <class T, int GROUP> using nvfp4 = Units<Nvfp4<T, GROUP>>;
template <class T, int GROUP> using nvfp4_rows = FourBitRows<Nvfp4<T, GROUP>>;

}  // namespace formats
