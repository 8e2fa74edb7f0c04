// E4M3 weights, [experts, n, k]. Kernels with FP8 tokens multiply them as they are.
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
      static_assert(C::TILE_K == ROW_BYTES);
      const int thread = block_thread<C>(), row = 64 * block + thread / 32 * 16 + thread % 32 / 4;
#pragma unroll
      for (int v = 0; v < 16; ++v) {
        const int k = v / 4, j = v % 4;
        const int byte = swizzled(row + j % 2 * 8, 4 * slab + k) + j / 2 * 8 + thread % 4 * 2;
        uint16_t codes;
        asm volatile("ld.shared.u16 %0, [%1];" : "=h"(codes) : "r"(stage + byte));
        a[k][j] = widened(codes);
      }
    }
  }

 private:
  using P = Pairs<T>;

  // A small float's exponent and mantissa, moved to the low end of T's exponent, give its value
  // times a power of two. That holds for subnormals too, but not for NaN.
  __device__ static uint32_t widened(uint16_t codes) {
#if __CUDA_ARCH__ >= 890
    if constexpr (!is_bf16<T>) {
      uint32_t pair;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
      return pair;
    }
#endif
    const uint32_t high = __byte_perm(codes, 0, 0x1404), sizes = high & twice(0x7f00);
    uint32_t nans;  // only NaN's size carries into the top bit, which this spreads over its half
    asm("prmt.b32 %0, %1, 0, 0xbb99;" : "=r"(nans) : "r"(sizes + twice(0x100)));
    const uint32_t bits = high & twice(0x8000) | sizes >> (11 - P::MANTISSA) | nans;
    return P::times(bits, P::power_of_two(P::BIAS - 7));
  }
};

}  // namespace formats
