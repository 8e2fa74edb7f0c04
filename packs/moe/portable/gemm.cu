// The grouped GEMM for sm_80 and later, on cp.async and mma.sync. Each four warps stand in for a
// warpgroup, so the schedule and the epilogue are the same as Hopper's.
#include "formats/all.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/schedule.cuh"
#include "gemm/tokens.cuh"

namespace portable {

template <class C> constexpr int THREADS = C::WARPGROUPS * WARPGROUP;
template <class C> constexpr int SHARED_BYTES = C::STAGES * C::STAGE_BYTES;

// The first of the warpgroup's blocks of 64 weight rows.
template <class C> __device__ int first_block() {
  return C::WARPGROUPS > 1 ? threadIdx.x / WARPGROUP * C::M_BLOCKS : 0;
}

// Adds a stage's products, for the first N tokens.
template <class C, int N>
__device__ void multiply(Accumulators<C>& acc, const Problem& problem, uint32_t stage) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int slab = 0; slab < C::SLABS; ++slab) {
    Fragment a[C::M_BLOCKS][4];
#pragma unroll
    for (int i = 0; i < C::M_BLOCKS; ++i) {
      C::Format::template decode<C>(a[i], problem, stage, first_block<C>() + i, slab);
    }
    const uint32_t tokens = stage + C::STAGE_WEIGHTS + slab * C::TOKEN_SLAB;
#pragma unroll
    for (int v = 0; v < N / 4; ++v) {
      const int k = v / (N / 16), j = v % (N / 16) * 2;
      uint32_t b[4];
      load_matrices(b, tokens + swizzled(8 * (j + lane / 16) + lane % 8, 2 * k + lane / 8 % 2));
#pragma unroll
      for (int i = 0; i < C::M_BLOCKS; ++i) {
        mma<typename C::T>(acc[i][j], a[i][k], b[0], b[1]);
        mma<typename C::T>(acc[i][j + 1], a[i][k], b[2], b[3]);
      }
    }
  }
}

// A stage has one column of the scales, so its sum is scaled as a whole, in FP32.
template <class C>
__device__ void multiply_scaled(Accumulators<C>& acc, const Problem& problem,
                                const Tensors& tensors, const Tile& tile, uint32_t stage,
                                int step) {
  static_assert(C::TILE_K == FP8_GROUP);
  const int first = tile.channel_tile * C::WEIGHT_ROWS + 64 * first_block<C>() +
                    threadIdx.x % WARPGROUP / 32 * 16 + threadIdx.x % 32 / 4;
  float scales[2 * C::M_BLOCKS];
  const auto load = [&](FloatType type, float factor) {
#pragma unroll
    for (int h = 0; h < 2 * C::M_BLOCKS; ++h) {
      const int row = first + h / 2 * 64 + h % 2 * 8, along = step * problem.weight_scales.column;
      const unsigned index = problem.weight_scale_index<C>(tile.expert, row) + along;
      scales[h] = load_scale(or_one(tensors.weight_scales), type, index) * factor;
    }
  };
  if (converts_scales(problem, tensors)) {
    load(problem.weight_scales.type, factor_of(problem, tensors, tile.expert));
  } else {
    load(FloatType::f32, 1);  // so that nothing waits for them until the products are done
  }
  with_width<C>(tile.rows, [&]<int N>() {
    Accumulators<C> part = {};
    multiply<C, N>(part, problem, stage);
    for_values<C, N>([&](int i, int j, int r) {
      acc[i][j][r] = fmaf(part[i][j][r], scales[2 * i + r / 2], acc[i][j][r]);
    });
  });
}

template <class C>
__global__ void __launch_bounds__(THREADS<C>, C::BLOCKS_PER_SM)
    gemm(const void* weights, const void* tokens, const __grid_constant__ Tensors tensors,
         const __grid_constant__ Problem problem) {
  using Format = typename C::Format;
  constexpr int STAGES = C::STAGES;
  static_assert(C::TRANSPOSED && C::CLUSTER == 1 && C::TOKEN_STEP % 16 == 0);
  static_assert(!C::FUSED_FINALIZE && !C::FP8_TOKENS);
  static_assert(C::WARPGROUPS * Epilogue<C>::BYTES <= SHARED_BYTES<C>, "it reuses the stages");
  extern __shared__ __align__(128) char shared[];
  const auto stage = [](int step) {
    return shared_address(shared) + step % STAGES * C::STAGE_BYTES;
  };
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int k_steps = C::k_steps(problem);
  Schedule<C> schedule(problem, tensors.workspace);
  for (Tile tile; schedule.next(tile);) {
    const typename Format::template TileCopier<C, THREADS<C>> codes(
        at_offset<char>(weights, tile.expert * problem.weight_strides.expert), problem, tile);
    const typename Format::template ScaleCopier<C, THREADS<C>> scales(problem, tensors, tile,
                                                                      threadIdx.x);
    const auto token_rows =
        gather_tokens<C, THREADS<C>>(tokens, problem, tensors.workspace, tile, threadIdx.x);
    const auto load = [&](int step) {
      if (step < k_steps) {
        codes.copy(stage(step), step);
        scales.copy(stage(step), step);
        token_rows.copy(stage(step) + C::STAGE_WEIGHTS, step, problem.depth);
      }
      commit_copies();
    };

    Accumulators<C> acc = {};
#pragma unroll 1
    for (int step = 1 - STAGES; step < k_steps; ++step) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();  // this step has landed, and the stage of the one before is free
      load(step + STAGES - 1);
      if (step < 0) continue;
      if constexpr (Format::SCALING == Scaling::steps) {
        multiply_scaled<C>(acc, problem, tensors, tile, stage(step), step);
      } else {
        with_width<C>(tile.rows, [&]<int N>() { multiply<C, N>(acc, problem, stage(step)); });
      }
    }
    __syncthreads();
    Epilogue<C>(problem, tensors, shared, threadIdx.x / WARPGROUP, tile).run(acc);
  }
}

}  // namespace portable
