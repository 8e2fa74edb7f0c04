// Decodes quantized weights, in registers, to the A operand of a 16-bit MMA.
//
// Of its four registers, [j] holds two neighbours along K: of row `lane / 4 + 8 (j % 2)`, from
// k = 2 (lane % 4) + 8 (j / 2). cubin_loader/moe/packing.py lays 4-bit weights out to suit that.
#pragma once

#include "gemm/problem.cuh"

using Fragment = uint32_t[4];

constexpr bool BF16 = is_same<T, bf16>;
constexpr int MANTISSA = BF16 ? 7 : 10, BIAS = BF16 ? 127 : 15;

constexpr __device__ uint32_t twice(uint32_t half) { return half * 0x10001; }
constexpr __device__ uint32_t power_of_two(int exponent) {
  return twice((exponent + BIAS) << MANTISSA);
}
constexpr __device__ uint32_t moved(uint32_t bits, int left) {
  return left >= 0 ? bits << left : bits >> -left;
}

template <class U> struct Pair { using type = __nv_bfloat162; };
template <> struct Pair<f16> { using type = __half2; };

template <class Operation>
__device__ uint32_t on_pairs(uint32_t a, uint32_t b, Operation operation) {
  using P = typename Pair<T>::type;
  const P result = operation(reinterpret_cast<P&>(a), reinterpret_cast<P&>(b));
  return reinterpret_cast<const uint32_t&>(result);
}

__device__ inline uint32_t times(uint32_t a, uint32_t b) {
  return on_pairs(a, b, [](auto x, auto y) { return __hmul2_rn(x, y); });
}

// Two bytes of a word, each in the low end of a half.
__device__ inline uint32_t spread_bytes(uint32_t word, int pair) {
  return __byte_perm(word, 0, pair ? 0x4342 : 0x4140);
}

// A small float's exponent and mantissa, moved to the low end of T's exponent, give its value times
// a power of two. That holds for subnormals too.
__device__ inline uint32_t decode_e4m3(uint32_t two_bytes) {
  const uint32_t high = __byte_perm(two_bytes, 0, 0x1404);
  const uint32_t bits = high & twice(0x8000) | (high & twice(0x7f00)) >> (11 - MANTISSA);
  return times(bits, power_of_two(BIAS - 7));
}

// A thread's share of 64 rows by 64 K of 4-bit weights: four MMA steps.
class Unit {
 public:
  __device__ explicit Unit(uint32_t address)
      : Unit(address, address + UNIT_CODE_BYTES, threadIdx.x % WARPGROUP) {}

  // Each warp's 16 rows are a quarter of the codes and a quarter of the scales.
  __device__ Unit(uint32_t codes, uint32_t scales, int thread) {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(codes_[0]), "=r"(codes_[1]), "=r"(codes_[2]), "=r"(codes_[3])
                 : "r"(codes + thread * 16));
    scales += thread / 4 * SCALE_BYTES;
    if constexpr (SCALE_BYTES == 8) {
      asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                   : "=r"(scales_[0]), "=r"(scales_[1])
                   : "r"(scales));
    } else {
      asm volatile("ld.shared.u32 %0, [%1];" : "=r"(scales_[0]) : "r"(scales));
    }
  }

  // FP4 weights come out FP4_GAIN times too small, which lets one multiplication do.
  __device__ void decode(int step, Fragment& a) const {
    const uint32_t scales = scales_of(step * 16 / SCALE_GROUP);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      a[j] = on_pairs(codes_of(codes_[step], j), scales, [&](auto codes, auto both) {
        return __hmul2_rn(codes, decltype(both)(j % 2 ? both.y : both.x, j % 2 ? both.y : both.x));
      });
    }
  }

 private:
  static constexpr int SCALE_BYTES = UNIT_SCALE_BYTES / 32;  // for a thread's two rows

  __device__ static uint32_t codes_of(uint32_t word, int j) {
    if constexpr (FORMAT == Format::int4) {
      // In the mantissa of 2^MANTISSA, a code counts in ones.
      constexpr uint32_t ONES = power_of_two(MANTISSA);
      uint32_t biased;
      asm("lop3.b32 %0, %1, %2, %3, 0xea;"  // (a & b) | c
          : "=r"(biased)
          : "r"(word >> 4 * j), "n"(twice(15)), "r"(ONES));
      return on_pairs(biased, ONES | twice(8), [](auto x, auto y) { return __hsub2_rn(x, y); });
    } else {
      // The bits lie so that, for BF16, the first two codes need one shift for both their parts.
      constexpr int SIGNS[] = {15, 9, 13, 14}, SIZES[] = {6, 0, 3, 10};
      const int sign = SIGNS[j], size = SIZES[j];
      return moved(word, 15 - sign) & twice(0x8000) |
             moved(word, MANTISSA - 1 - size) & twice(7 << MANTISSA - 1);
    }
  }

  // For the thread's two rows. An FP4 code is 2^(BIAS - 1) too small, and these make up for all of
  // that but FP4_GAIN.
  __device__ uint32_t scales_of(int group) const {
    if constexpr (FORMAT == Format::int4) return scales_[group];
    const uint32_t bytes = spread_bytes(scales_[group / 2], group % 2);
    if constexpr (FORMAT == Format::nvfp4) {
      const uint32_t scales = bytes << MANTISSA - 3;
      if constexpr (!BF16) return times(scales, power_of_two(15));
      return times(times(scales, power_of_two(120)), power_of_two(119));
    }
    if constexpr (BF16) return (bytes + twice(119)) << MANTISSA;
    return (__vmaxu2(bytes, twice(105)) - twice(105)) << MANTISSA;  // zero below FP16's range
  }

  uint32_t codes_[4], scales_[2];
};
