// The warpgroup matrix instruction: D[64, N] += A[64, K] * B[N, K], with 32 bytes of K.
// A comes from shared memory, or as a fragment from registers.
#pragma once

#include "common/numbers.cuh"
#include "hopper/wgmma_operands.h"

// Describes K-major rows of 128 swizzled bytes, in groups of 8 rows that lie 1024 bytes apart.
// Adding (bytes / 16) moves it along, also by one step of K within a row.
__device__ inline uint64_t operand_at(uint32_t address) {
  constexpr uint64_t GROUP_STRIDE = uint64_t{1024 / 16} << 32, SWIZZLE_128 = uint64_t{1} << 62;
  return SWIZZLE_128 | GROUP_STRIDE | ((address & 0x3ffff) / 16);
}

__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int PENDING> __device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

template <int N> struct Wgmma;

// Outputs are numbered before inputs, so the inputs pose as outputs to get numbers that do not
// depend on N. The assembler sees that they are only read.
#define WGMMA(N, SHAPE_AND_TYPES, A, TAIL)                                                      \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %2, 0;"                                      \
               "  wgmma.mma_async.sync.aligned.m64n" #N SHAPE_AND_TYPES " {" NAMES_##N "}, " A  \
               ", %1, add, 1, 1" TAIL "; }"                                                     \
               : "+l"(a), "+l"(b), "+r"(add), "+r"(r[0]), "+r"(r[1]), "+r"(r[2]), "+r"(r[3]),   \
                 "+r"(r[4]), VALUES_##N)

#define DEFINE_WIDTH(N)                                                                         \
  template <> struct Wgmma<N> {                                                                 \
    template <class T>                                                                          \
    __device__ static void run(float (*d)[4], uint64_t a, uint64_t b, int add) {                \
      uint32_t r[5] = {};                                                                       \
      if constexpr (is_bf16<T>) {                                                               \
        WGMMA(N, "k16.f32.bf16.bf16", "%0", ", 0, 0");                                          \
      } else {                                                                                  \
        WGMMA(N, "k16.f32.f16.f16", "%0", ", 0, 0");                                            \
      }                                                                                         \
    }                                                                                           \
    template <class T>                                                                          \
    __device__ static void run(float (*d)[4], const uint32_t (&f)[4], uint64_t b, int add) {    \
      uint64_t a = 0;                                                                           \
      uint32_t r[5] = {f[0], f[1], f[2], f[3]};                                                 \
      if constexpr (is_bf16<T>) {                                                               \
        WGMMA(N, "k16.f32.bf16.bf16", "{%3, %4, %5, %6}", ", 0");                               \
      } else {                                                                                  \
        WGMMA(N, "k16.f32.f16.f16", "{%3, %4, %5, %6}", ", 0");                                 \
      }                                                                                         \
    }                                                                                           \
    __device__ static void run_fp8(float (*d)[4], uint64_t a, uint64_t b, int add) {            \
      uint32_t r[5] = {};                                                                       \
      WGMMA(N, "k32.f32.e4m3.e4m3", "%0", "");                                                  \
    }                                                                                           \
    __device__ static void run_fp8(float (*d)[4], const uint32_t* f, uint64_t b, int add) {     \
      uint64_t a = 0;                                                                           \
      uint32_t r[5] = {f[0], f[1], f[2], f[3]};                                                 \
      WGMMA(N, "k32.f32.e4m3.e4m3", "{%3, %4, %5, %6}", "");                                    \
    }                                                                                           \
  };

FOR_EACH_WIDTH(DEFINE_WIDTH)
