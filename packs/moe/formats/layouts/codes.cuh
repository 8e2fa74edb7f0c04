// Weights that are codes with a scale for each group. They are decoded in registers.
//
// A layout takes the meaning of the bits from a type, Codes, which has:
//
//   T, SCALING, GAIN     As a format has them.
//   GROUP, SCALE_BYTES   A scale of this size serves this much of a row.
//   from_unit(word, j)   Register j of a fragment, unscaled, from a word of a unit.
//   multipliers(scales, group)   For a thread's two rows, in T.
//
// and the members of CodeDefaults. For 4-bit weights in rows, it also has:
//
//   from_byte(byte)      A register from two codes as checkpoints store them, the first one low.
//   checked(word)        Scales that nobody has checked, with any that are out of range made to
//                        give results that are not finite.
//
// `scales` are a thread's for 64 of K: by group, and then by row.
#pragma once

#include "common/pairs.cuh"
#include "formats/format.cuh"

struct CodeDefaults {
  static constexpr int BITS = 4;
  static constexpr bool ZERO_POINTS = false;  // if so, `from_unit` takes them too

  // Applies whatever the multipliers could not hold.
  __device__ static void finish(Fragment (&)[4], const uint32_t (&)[2]) {}
};

// Codes whose scales are in T, and are all that they are multiplied by.
template <class Type, int SCALE_GROUP> struct PlainScales : CodeDefaults {
  using T = Type;
  static constexpr int GROUP = SCALE_GROUP, SCALE_BYTES = 2;
  static constexpr Scaling SCALING = Scaling::none;
  static constexpr float GAIN = 1;

  __device__ static uint32_t multipliers(const uint32_t (&scales)[2], int group) {
    return scales[group];
  }
};

constexpr int ZERO_GROUP = 32;  // a zero point is a byte, and is repeated for a larger group

template <class Codes> INDEX_MATH int coded_bytes(int rows, int k) {
  return rows * k / (8 / Codes::BITS) + rows * k / Codes::GROUP * Codes::SCALE_BYTES +
         Codes::ZERO_POINTS * rows * k / ZERO_GROUP;
}

// `codes(k, j)` gives register j of MMA step k.
template <class Codes, class Source>
__device__ void decode_slab(Fragment (&a)[4], const uint32_t (&scales)[2], Source codes) {
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const uint32_t both = Codes::multipliers(scales, k * 16 / Codes::GROUP);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      a[k][j] = Pairs<typename Codes::T>::times_one(codes(k, j), both, j % 2);
    }
  }
  Codes::finish(a, scales);
}

// E2M1 codes, with scales of one byte. Moved to the low end of T's exponent, a code has its own
// value over 2^(BIAS - 1), and the multipliers make up for all of that but GAIN.
template <class Type> struct E2m1 : CodeDefaults {
  using T = Type;
  using P = Pairs<T>;
  static constexpr int SCALE_BYTES = 1;

  // The bits lie so that, for BF16, the first two codes need one shift for both their parts.
  __device__ static uint32_t from_unit(uint32_t word, int j) {
    constexpr int SIGNS[] = {15, 9, 13, 14}, SIZES[] = {6, 0, 3, 10};
    return joined(moved(word, 15 - SIGNS[j]), moved(word, SIZE_AT - SIZES[j]));
  }

  // A multiplication puts a copy of the byte in each half, the second one four bits lower.
  __device__ static uint32_t from_byte(uint32_t byte) {
    return joined(byte * (0x1001 << 12), byte * (0x1001 << SIZE_AT));
  }

 protected:
  // A group's two scales, each in the low end of a half.
  __device__ static uint32_t spread(const uint32_t (&scales)[2], int group) {
    return __byte_perm(scales[group / 2], 0, group % 2 ? 0x4342 : 0x4140);
  }

 private:
  static constexpr int SIZE_AT = P::MANTISSA - 1;

  static constexpr __device__ uint32_t moved(uint32_t bits, int left) {
    return left >= 0 ? bits << left : bits >> -left;
  }

  __device__ static uint32_t joined(uint32_t signs, uint32_t sizes) {
    return signs & twice(0x8000) | sizes & twice(7 << SIZE_AT);
  }
};
