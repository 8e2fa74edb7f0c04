// The warp's matrix instruction, D[16, 8] += A[16, K] * B[8, K], with 32 bytes of K, and the
// loading of its operands.
#pragma once

#include "common/numbers.cuh"

// A thread's share of A, as wgmma also takes it. In 16 bits, [j] holds two neighbours along K: of
// row `lane / 4 + 8 (j % 2)`, from k = 2 (lane % 4) + 8 (j / 2).
using Fragment = uint32_t[4];

template <bool TRANSPOSE = false> __device__ void load_matrices(Fragment& r, uint32_t address) {
#define LOAD_MATRICES(TRANS)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory")
  if constexpr (TRANSPOSE) {
    LOAD_MATRICES(".trans");
  } else {
    LOAD_MATRICES("");
  }
#undef LOAD_MATRICES
}

template <class T, bool FP8 = false>
__device__ void mma(float (&d)[4], const Fragment& a, uint32_t b0, uint32_t b1) {
#define MMA(K, TYPE)                                                                      \
  asm("mma.sync.aligned.m16n8" K ".row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3},"     \
      " {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                    \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (FP8) {
    MMA("k32", "e4m3");
  } else if constexpr (is_bf16<T>) {
    MMA("k16", "bf16");
  } else {
    MMA("k16", "f16");
  }
#undef MMA
}
