// Arithmetic on two 16-bit floats in one register, for decoding quantized weights.
#pragma once

#include "common/numbers.cuh"

constexpr __device__ uint32_t twice(uint32_t half) { return half * 0x10001; }

template <class T> struct Pairs {
  static constexpr int MANTISSA = is_bf16<T> ? 7 : 10, BIAS = is_bf16<T> ? 127 : 15;

  static constexpr __device__ uint32_t power_of_two(int exponent) {
    return twice((exponent + BIAS) << MANTISSA);
  }

  __device__ static uint32_t minus(uint32_t a, uint32_t b) {
    return bits(__hsub2_rn(pair(a), pair(b)));
  }

  __device__ static uint32_t times(uint32_t a, uint32_t b) {
    return bits(__hmul2_rn(pair(a), pair(b)));
  }

  // The larger of `size` and the size of `value`, in each half.
  __device__ static uint32_t larger_size(uint32_t size, uint32_t value) {
    return bits(__hmax2(pair(size), __habs2(pair(value))));
  }

  // (a & MASK) ^ b. Given two constants, the compiler would take two instructions.
  template <uint32_t MASK> __device__ static uint32_t masked(uint32_t a, uint32_t b) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(a), "n"(MASK), "r"(b));
    return result;
  }

  // Both of `a`, minus the first or the second of `b`.
  __device__ static uint32_t minus_one(uint32_t a, uint32_t b, bool second) {
    const T one = second ? pair(b).y : pair(b).x;
    return bits(__hsub2_rn(pair(a), Pair(one, one)));
  }

  // Both of `a`, times the first or the second of `b`.
  __device__ static uint32_t times_one(uint32_t a, uint32_t b, bool second) {
    const T one = second ? pair(b).y : pair(b).x;
    return bits(__hmul2_rn(pair(a), Pair(one, one)));
  }

 private:
  using Pair = std::conditional_t<is_bf16<T>, __nv_bfloat162, __half2>;

  __device__ static Pair pair(uint32_t both) { return reinterpret_cast<const Pair&>(both); }
  __device__ static uint32_t bits(Pair both) { return reinterpret_cast<const uint32_t&>(both); }
};
