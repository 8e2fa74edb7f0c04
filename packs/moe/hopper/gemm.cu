// The grouped GEMM for Hopper: persistent blocks, in which one warpgroup loads and the others
// multiply. The weight format, the orientation and the epilogue are parts of this one skeleton.
#include "gemm/gather.cuh"
#include "gemm/schedule.cuh"

#if VARIANT_FP8_TOKENS && VARIANT_TRANSPOSE_MMA_OUTPUT
#include "hopper/fp8_transposed.cuh"
#elif VARIANT_FP8_TOKENS
#include "hopper/fp8.cuh"
#else
#ifdef VARIANT_PACKING
#include "hopper/four_bit.cuh"
#else
#include "hopper/dense.cuh"
#endif
template <int THREADS> struct ScaleLoader {  // these formats have no scales apart from the weights
  __device__ ScaleLoader(const Problem&, const Tensors&, const Tile&, int) {}
  __device__ void copy(const Ring&, int) const {}
};
#endif

constexpr int THREADS = (WARPGROUPS + 1) * WARPGROUP;

// Where the accumulators outgrow an even share of the registers, the producer gives up its own.
constexpr int EVEN_SHARE = 65536 / (THREADS * BLOCKS_PER_SM) / 8 * 8;
constexpr int HELD =
    (M_BLOCKS + FP8_TOKENS) * TILE_N / 2 + (FOUR_BIT ? 32 : FP8_TOKENS * TILE_N / 4);
constexpr bool REBALANCE = HELD + 56 > EVEN_SHARE && EVEN_SHARE < 256;
constexpr int PRODUCER_REGISTERS = GEMM1 && !(FP8_TOKENS && TRANSPOSED) ? 56 : 40;
constexpr int CONSUMER_REGISTERS =
    EVEN_SHARE + (EVEN_SHARE - PRODUCER_REGISTERS) / WARPGROUPS / 8 * 8;

extern "C" __device__ const unsigned shared_bytes = SHARED_BYTES;

#if VARIANT_GEMM == 1
using Tokens = const void*;
constexpr int PRODUCER_ARRIVALS = WARPGROUP + 1;

// Every thread gathers tokens, and one of them also asks TMA for the weights.
__device__ void produce(const TensorMap& weights, const Tokens& tokens, const Problem& problem,
                        const Tensors& tensors, Ring ring) {
  const int thread = threadIdx.x % WARPGROUP;
  const bool last_warp = __shfl_sync(ALL_LANES, thread / 32, 0) == 3;
  Schedule schedule(problem, tensors.workspace);
  for (Tile tile; schedule.next(tile);) {
    const auto gather = gather_tokens<WARPGROUP>(tokens, problem, tensors.workspace, tile, thread);
    const ScaleLoader<WARPGROUP> scales(problem, tensors, tile, thread);
    for (int step = 0; step < problem.k_steps(); ++step, ring.advance()) {
      ring.wait_until_empty();
      if (last_warp && elect_one()) load_weights(weights, problem, tile, step, ring);
      gather.copy(ring.tokens(), step, problem.depth);
      scales.copy(ring, step);
      ring.full().arrive_when_copies_land();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}
#else
using Tokens = TensorMap;
constexpr int SCALE_THREADS = FP8_TOKENS ? 64 : 0;
constexpr int PRODUCER_ARRIVALS = 2 + SCALE_THREADS;

__device__ void produce_scales(const Problem& problem, const Tensors& tensors, Ring ring) {
  Schedule schedule(problem, tensors.workspace);
  for (Tile tile; schedule.next(tile);) {
    const ScaleLoader<64> scales(problem, tensors, tile, threadIdx.x % 64);
    wait_for_previous_kernel();
    for (int step = 0; step < problem.k_steps(); ++step, ring.advance()) {
      ring.wait_until_empty();
      scales.copy(ring, step);
      ring.full().arrive_when_copies_land();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// Two warps load. Only the one with the tokens waits for GEMM1, so weights arrive meanwhile.
__device__ void produce(const TensorMap& weights, const Tokens& tokens, const Problem& problem,
                        const Tensors& tensors, Ring ring) {
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x % WARPGROUP / 32, 0);
  if (SCALE_THREADS && warp > 1) return produce_scales(problem, tensors, ring);
  if (warp > 1) return;
  if (warp == 1) tokens.prefetch();
  Schedule schedule(problem, tensors.workspace);
  for (Tile tile; schedule.next(tile);) {
    if (warp == 1) wait_for_previous_kernel();
    const int boxes = ceil_div(tile.rows, TOKEN_STEP);
    for (int step = 0; step < problem.k_steps(); ++step, ring.advance()) {
      ring.wait_until_empty();
      if (!elect_one()) continue;
      if (warp == 0) {
        load_weights(weights, problem, tile, step, ring);
        continue;
      }
      ring.full().arrive_expecting(SLABS * boxes * TOKEN_STEP * ROW_BYTES);
#pragma unroll 1
      for (int row = 0; row < tile.rows; row += TOKEN_STEP) {
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
          load_box(ring.tokens() + slab * TOKEN_SLAB + row * ROW_BYTES, tokens, ring.full(),
                   step * TILE_K + slab * SLAB_K, tile.first_row + row);
        }
      }
    }
  }
  wait_for_previous_kernel();  // even with no tiles, or the next kernel could overtake that one
}
#endif

__device__ void consume(const Problem& problem, const Tensors& tensors, Ring ring, char* shared,
                        int warpgroup) {
  Schedule schedule(problem, tensors.workspace);
  const int k_steps = problem.k_steps(), m = warpgroup * GROUP_M;
  // A tile's first wgmma overwrites these. Declared per tile, ptxas would copy or serialize them.
  Accumulators acc = {};
  for (Tile tile; schedule.next(tile);) {
    const Epilogue epilogue(problem, tensors, shared + STAGING_OFFSET, warpgroup, tile);
    if constexpr (TRANSPOSED) {
      with_width(tile.rows, [&]<int N>() { multiply<N>(acc, ring, problem, m); });
    } else if (epilogue.rows() > 0) {
      multiply<TILE_N>(acc, ring, problem, m);
    } else {  // all its rows are padding, so it leaves the tensor cores to the other warpgroup
      for (int step = 0; step < k_steps; ++step, ring.advance()) {
        ring.wait_until_full();
        __syncwarp();
        ring.release();
      }
    }
    epilogue.run(acc);
    __syncwarp();  // or the compiler, unsure that the lanes have met, uses no uniform registers
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
#if VARIANT_CLUSTER_BLOCKS > 1
    __cluster_dims__(CLUSTER)
#endif
    gemm(const __grid_constant__ TensorMap weights, const __grid_constant__ Tokens tokens,
         const __grid_constant__ Tensors tensors, const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) char shared[];
  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  const Ring ring(shared);
  if (threadIdx.x == 0) ring.init_barriers(PRODUCER_ARRIVALS);
  if (threadIdx.x == 32) weights.prefetch();
  CLUSTER > 1 ? sync_cluster() : __syncthreads();

  // GEMM1 waits first, so the kernels after it may read the routing without waiting.
  if (GEMM1) wait_for_previous_kernel();
  let_next_kernel_start();

  if (warpgroup == WARPGROUPS) {
    if constexpr (REBALANCE) give_up_registers<PRODUCER_REGISTERS>();
    produce(weights, tokens, problem, tensors, ring);
    if (CLUSTER > 1) sync_cluster();  // the other block still arrives on this one's barriers
  } else {
    if constexpr (REBALANCE) take_registers<CONSUMER_REGISTERS>();
    consume(problem, tensors, ring, shared, warpgroup);
    if (CLUSTER > 1) sync_cluster();
  }
}
