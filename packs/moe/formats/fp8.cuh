// E4M3 weights, [experts, n, k]. Kernels with FP8 tokens multiply them as they are, and the
// others widen them IN_RUNS.
#pragma once

#include "common/pairs.cuh"
#include "formats/layouts/rows.cuh"

namespace formats {

template <class Type> struct fp8 : Rows<8> {
  using T = Type;
  static constexpr Scaling SCALING = Scaling::steps;

  template <class C>
  __device__ static void decode(Fragment (&a)[4], const Problem& problem, uint32_t stage, int block,
                                int slab) {
    if constexpr (C::FP8_TOKENS) {
      Rows::decode<C>(a, problem, stage, block, slab);
    } else {
      const int thread = block_thread<C>(), row = 64 * block + thread / 32 * 16 + thread % 32 / 4;
      const uint32_t own = stage + slab / 2 * C::WEIGHT_ROWS * ROW_BYTES +
                           swizzled(row, slab % 2 * 4 + thread % 4);
      uint32_t runs[2][4], largest[2] = {};
      read_words<4>(runs[0], own);
      read_words<4>(runs[1], own + 8 * ROW_BYTES);
#pragma unroll
      for (int v = 0; v < 16; ++v) {
        const int k = v / 4, j = v % 4;
        a[k][j] = widened(runs[j % 2][k], j / 2);
        largest[j % 2] = P::larger_size(largest[j % 2], a[k][j]);
      }
#pragma unroll
      for (int h = 0; h < 2; ++h) a[3][h] = with_nans(a[3][h], largest[h]);
    }
  }

 private:
  using P = Pairs<T>;

  // A small float's exponent and mantissa, moved to the low end of T's exponent, give its value
  // times a power of two. That holds for subnormals too, but NaN becomes 480.
  __device__ static uint32_t widened(uint32_t codes, bool upper) {
    constexpr int SHIFT = P::MANTISSA - 3;
    uint32_t signed_halves;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(signed_halves) : "r"(codes), "r"(upper ? 0xb3a2 : 0x9180));
    const uint32_t bits = signed_halves << SHIFT & twice(0x8000 | 0x7f << SHIFT);
    return P::times(bits, P::power_of_two(P::BIAS - 7));
  }

  // One NaN spoils all of a row's sums, so it need not be in its own place. Times 35/32 of this
  // power of two, 448 is finite and 480 is not.
  __device__ static uint32_t with_nans(uint32_t values, uint32_t largest) {
    constexpr uint32_t LIMIT = P::power_of_two(P::BIAS - 8) | twice(3 << (P::MANTISSA - 5));
    return P::minus(values, P::times(P::times(largest, LIMIT), 0));
  }
};

}  // namespace formats
