// Stands in for the device's 16-bit arithmetic, for units.cpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <type_traits>

#define __device__

struct bf16;
struct f16;
template <class T> constexpr bool is_bf16 = std::is_same_v<T, bf16>;

constexpr uint32_t twice(uint32_t half) { return half * 0x10001; }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t picks) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
  return word;
}

inline uint32_t __vabsdiffu4(uint32_t a, uint32_t b) {
  uint32_t word = 0;
  for (int i = 0; i < 32; i += 8) word |= std::abs(int(a >> i & 255) - int(b >> i & 255)) << i;
  return word;
}

template <class T> struct Pairs {
  static constexpr int MANTISSA = is_bf16<T> ? 7 : 10, BIAS = is_bf16<T> ? 127 : 15;

  static constexpr uint32_t power_of_two(int power) { return twice((power + BIAS) << MANTISSA); }

  template <uint32_t MASK> static uint32_t masked(uint32_t a, uint32_t b) { return (a & MASK) ^ b; }

  static uint32_t minus(uint32_t a, uint32_t b) {
    return rounded(value(a) - value(b)) | rounded(value(a >> 16) - value(b >> 16)) << 16;
  }
  static uint32_t times(uint32_t a, uint32_t b) {
    return rounded(value(a) * value(b)) | rounded(value(a >> 16) * value(b >> 16)) << 16;
  }
  static uint32_t minus_one(uint32_t a, uint32_t b, bool second) {
    return minus(a, one(b, second));
  }
  static uint32_t times_one(uint32_t a, uint32_t b, bool second) {
    return times(a, one(b, second));
  }

  static double value(uint16_t bits) {
    const int exponent = (bits & 0x7fff) >> MANTISSA, fraction = bits & ((1 << MANTISSA) - 1);
    if (exponent > 2 * BIAS) return fraction ? NAN : bits >> 15 ? -INFINITY : INFINITY;
    const int steps = fraction + ((exponent > 0) << MANTISSA);
    return std::ldexp(bits >> 15 ? -steps : steps, std::max(exponent, 1) - BIAS - MANTISSA);
  }

 private:
  static uint32_t one(uint32_t pair, bool second) { return twice(uint16_t(pair >> 16 * second)); }

  static uint32_t rounded(double x) {
    constexpr int INFINITE = (2 * BIAS + 1) << MANTISSA;
    if (!std::isfinite(x)) return INFINITE + 1;
    const int power = std::max(std::ilogb(x), 1 - BIAS);
    const int steps = std::nearbyint(std::ldexp(std::abs(x), MANTISSA - power));
    return std::signbit(x) << 15 | std::min(((power + BIAS - 1) << MANTISSA) + steps, INFINITE);
  }
};

struct float2 {
  float x, y;
};

template <class T> float2 unpack_pair(uint32_t pair) {
  return {float(Pairs<T>::value(pair)), float(Pairs<T>::value(pair >> 16))};
}
