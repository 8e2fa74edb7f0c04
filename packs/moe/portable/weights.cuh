// For each weight format: how a tile's weights reach a stage, and how that stage is multiplied.
#pragma once

#include "common/fp8.cuh"
#include "gemm/decode.cuh"
#include "gemm/gather.cuh"
#include "gemm/mma.cuh"

constexpr int THREADS = WARPGROUPS * WARPGROUP;

// The first of the warp's rows in each block of 64.
__device__ inline int warp_row() {
  return threadIdx.x / WARPGROUP * GROUP_M + threadIdx.x % WARPGROUP / 32 * 16;
}

// One MMA step, number k of the stage, on the first N tokens.
template <int N>
__device__ void multiply_step(Accumulators& acc, const Fragment (&a)[M_BLOCKS], uint32_t stage,
                              int k) {
  const int lane = threadIdx.x % 32;
  const uint32_t tokens = stage + STAGE_WEIGHTS + k / 4 * TOKEN_SLAB;
#pragma unroll
  for (int j = 0; j < N / 8; j += 2) {
    uint32_t b[4];
    load_matrices(b, tokens + swizzled(8 * (j + lane / 16) + lane % 8, k % 4 * 2 + lane / 8 % 2));
#pragma unroll
    for (int i = 0; i < M_BLOCKS; ++i) {
      mma(acc[i][j], a[i], b[0], b[1]);
      mma(acc[i][j + 1], a[i], b[2], b[3]);
    }
  }
}

#ifdef VARIANT_PACKING

class Weights {
 public:
  __device__ Weights(const char* expert, const Problem& problem, const Tensors&, const Tile& tile)
      : problem_(problem), expert_(expert), first_block_(tile.channel_tile * BLOCKS) {}

  // Units past the ends become zeros.
  __device__ void copy(uint32_t stage, int step) const {
    const int bytes = (ceil_div(problem_.depth, 64) - step * SLABS) * UNIT_BYTES;
#pragma unroll
    for (int block = 0; block < BLOCKS; ++block) {
      const bool exists = (first_block_ + block) * 64 < problem_.channels << problem_.gated;
      const char* from =
          expert_ + (first_block_ + block) * problem_.weight_strides.channel + step * SPAN;
      for (int byte = threadIdx.x * 16; byte < SPAN; byte += THREADS * 16) {
        const bool inside = exists && byte < bytes;
        copy_chunk(stage + block * SPAN + byte, inside ? from + byte : expert_, inside);
      }
    }
  }

  template <int N> __device__ void multiply(Accumulators& acc, uint32_t stage, int) const {
#pragma unroll
    for (int k = 0; k < SLABS * 4; k += 4) {
      Fragment a[4][M_BLOCKS];
#pragma unroll
      for (int i = 0; i < M_BLOCKS; ++i) {
        const Unit unit(stage + (warp_row() / 64 + i) * SPAN + k / 4 * UNIT_BYTES);
#pragma unroll
        for (int step = 0; step < 4; ++step) unit.decode(step, a[step][i]);
      }
#pragma unroll
      for (int step = 0; step < 4; ++step) multiply_step<N>(acc, a[step], stage, k + step);
    }
  }

 private:
  static constexpr int BLOCKS = TILE_CHANNELS / 64, SPAN = SLABS * UNIT_BYTES;

  const Problem& problem_;
  const char* expert_;
  int first_block_;
};

#else

class Weights {
 public:
  __device__ Weights(const char* expert, const Problem& problem, const Tensors& tensors,
                     const Tile& tile)
      : problem_(problem),
        tensors_(tensors),
        tile_(tile),
        rows_(expert, threadIdx.x,
              min(TILE_CHANNELS, (problem.channels << problem.gated) - first_row()), [&](int row) {
                return problem.weight_strides.of(0, weight_row(first_row() + row, problem.gated));
              }) {}

  __device__ void copy(uint32_t stage, int step) const { rows_.copy(stage, step, problem_.depth); }

  template <int N> __device__ void multiply(Accumulators& acc, uint32_t stage, int step) const {
    if constexpr (FORMAT == Format::fp8) return multiply_fp8<N>(acc, stage, step);
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < SLABS * 4; ++k) {
      Fragment a[M_BLOCKS];
#pragma unroll
      for (int i = 0; i < M_BLOCKS; ++i) {
        const int row = warp_row() + 64 * i + lane % 16;
        load_matrices(a[i], stage + k / 4 * WEIGHT_SLAB + swizzled(row, k % 4 * 2 + lane / 16));
      }
      multiply_step<N>(acc, a, stage, k);
    }
  }

 private:
  __device__ int first_row() const { return tile_.channel_tile * TILE_CHANNELS; }

  // A stage has one column of the scales, so its sum is scaled as a whole, in FP32.
  template <int N> __device__ void multiply_fp8(Accumulators& acc, uint32_t stage, int step) const {
    static_assert(FORMAT != Format::fp8 || TILE_K == FP8_GROUP);
    const int lane = threadIdx.x % 32, row = warp_row() + lane / 4;
    float scales[2 * M_BLOCKS];
#pragma unroll
    for (int h = 0; h < 2 * M_BLOCKS; ++h) {
      const unsigned index =
          problem_.weight_scale_index(tile_.expert, first_row() + row + h / 2 * 64 + h % 2 * 8);
      scales[h] = tensors_.weight_scales[index + step * problem_.weight_scales.column];
    }
    Accumulators part = {};
#pragma unroll
    for (int k = 0; k < TILE_K / 16; ++k) {
      Fragment a[M_BLOCKS];
#pragma unroll
      for (int v = 0; v < M_BLOCKS * 4; ++v) {
        const int byte = swizzled(row + v / 4 * 64 + v % 2 * 8, k) + v / 2 % 2 * 8 + lane % 4 * 2;
        uint32_t codes;
        asm volatile("ld.shared.u16 %0, [%1];" : "=r"(codes) : "r"(stage + byte));
        a[v / 4][v % 4] = decode_e4m3(codes);
      }
      multiply_step<N>(part, a, stage, k);
    }
#pragma unroll
    for (int v = 0; v < M_BLOCKS * N / 2; ++v) {
      const int i = v % M_BLOCKS, j = v / M_BLOCKS / 4, r = v / M_BLOCKS % 4;
      acc[i][j][r] = fmaf(part[i][j][r], scales[2 * i + r / 2], acc[i][j][r]);
    }
  }

  const Problem& problem_;
  const Tensors& tensors_;
  const Tile& tile_;
  Gather<TILE_CHANNELS, THREADS, WEIGHT_BYTES> rows_;
};

#endif
