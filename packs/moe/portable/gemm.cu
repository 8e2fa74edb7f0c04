// The grouped GEMM for sm_80 and later, on cp.async and mma.sync. Each four warps stand in for a
// warpgroup, so the schedule and the epilogue are the same as Hopper's.
#include "gemm/epilogue.cuh"
#include "gemm/schedule.cuh"
#include "portable/weights.cuh"

static_assert(TRANSPOSED && CLUSTER == 1 && !FUSED_FINALIZE && !FP8_TOKENS && TOKEN_STEP % 16 == 0);
static_assert(WARPGROUPS * Epilogue::BYTES <= STAGES * STAGE_BYTES,
              "the epilogue reuses the stages");

extern "C" __device__ const unsigned shared_bytes = STAGES * STAGE_BYTES;

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    gemm(const char* weights, const void* tokens, const __grid_constant__ Tensors tensors,
         const __grid_constant__ Problem problem) {
  extern __shared__ __align__(128) char shared[];
  const auto stage = [](int step) { return shared_address(shared) + step % STAGES * STAGE_BYTES; };
  wait_for_previous_kernel();
  let_next_kernel_start();

  const int k_steps = problem.k_steps();
  Schedule schedule(problem, tensors.workspace);
  for (Tile tile; schedule.next(tile);) {
    const Weights tile_weights(weights + tile.expert * problem.weight_strides.expert, problem,
                               tensors, tile);
    const auto token_rows =
        gather_tokens<THREADS>(tokens, problem, tensors.workspace, tile, threadIdx.x);
    const auto load = [&](int step) {
      if (step < k_steps) {
        tile_weights.copy(stage(step), step);
        token_rows.copy(stage(step) + STAGE_WEIGHTS, step, problem.depth);
      }
      commit_copies();
    };

    Accumulators acc = {};
#pragma unroll 1
    for (int step = 1 - STAGES; step < k_steps; ++step) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();  // this step has landed, and the stage of the one before is free
      load(step + STAGES - 1);
      if (step < 0) continue;
      with_width(tile.rows, [&]<int N>() { tile_weights.multiply<N>(acc, stage(step), step); });
    }
    __syncthreads();
    Epilogue(problem, tensors, shared, threadIdx.x / WARPGROUP, tile).run(acc);
  }
}
