// E2M1 codes with an E8M0 scale for each 32, of at most 2^8.
#pragma once

#include "formats/layouts/four_bit_rows.cuh"
#include "formats/layouts/units.cuh"

namespace formats {

// FP16 has no range to spare for a gain. Without one, it decodes exactly every weight that it can
// hold, but a scale over 2 takes a second multiplication. Such scales are rare.
template <class T, int SCALE_GROUP, Scaling OVERALL> struct Mxfp4 : E2m1<T> {
  using P = Pairs<T>;
  static constexpr int GROUP = SCALE_GROUP;
  static constexpr Scaling SCALING = OVERALL;
  static constexpr float GAIN = is_bf16<T> ? 128 : 1;

  // This is the first scale whose multiplier is infinite.
  __device__ static uint32_t checked(uint32_t word) {
    return __vminu4(word, (127 + (is_bf16<T> ? 9 : 17)) * 0x01010101u);
  }

  __device__ static uint32_t multipliers(const uint32_t (&scales)[2], int group) {
    const uint32_t bytes = Mxfp4::spread(scales, group);
    if constexpr (is_bf16<T>) return (bytes + twice(119)) << P::MANTISSA;
    return __viaddmin_s16x2_relu(bytes, twice(uint16_t(30 - TWO)), twice(30)) << P::MANTISSA;
  }

  __device__ static void finish(Fragment (&a)[4], const uint32_t (&scales)[2]) {
    if (!is_bf16<T> && __any_sync(ALL_LANES, scales[0] & TWO * 0x01010101u)) {
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const uint32_t bytes = __vmaxu2(Mxfp4::spread(scales, k * 16 / GROUP), twice(TWO));
        const uint32_t rest = (bytes - twice(TWO - P::BIAS)) << P::MANTISSA;
#pragma unroll
        for (int j = 0; j < 4; ++j) a[k][j] = P::times_one(a[k][j], rest, j % 2);
      }
    }
  }

 private:
  static constexpr int TWO = 128;  // in E8M0; in FP16 its multiplier has the last exponent, 30
};

template <class T, int GROUP> using mxfp4 = Units<Mxfp4<T, GROUP, Scaling::none>>;
template <class T, int GROUP> using mxfp4_rows = FourBitRows<Mxfp4<T, GROUP, Scaling::rows>>;

}  // namespace formats
