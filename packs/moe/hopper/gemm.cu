// The grouped GEMM for Hopper: persistent blocks, in which one warpgroup loads and the others
// multiply. The weight format, the orientation and the epilogue are parts of this one skeleton.
#include "formats/all.cuh"
#include "hopper/fp8.cuh"
#include "hopper/fp8_from_registers.cuh"
#include "hopper/fp8_transposed.cuh"
#include "hopper/from_registers.cuh"
#include "hopper/from_shared.cuh"
#include "hopper/producer.cuh"

namespace hopper {

template <class C> constexpr int THREADS = (C::WARPGROUPS + 1) * WARPGROUP;
template <class C> constexpr int SHARED_BYTES = Memory<C>::END;

// Where the accumulators outgrow an even share of the registers, the producer gives up its own.
template <class C> struct Registers {
  static constexpr int EVEN = 65536 / (THREADS<C> * C::BLOCKS_PER_SM) / 8 * 8;
  static constexpr int OPERANDS = C::FP8_TOKENS ? C::TILE_N * 3 / 4 : C::Format::DECODED * 32;
  static constexpr bool REBALANCE =
      C::M_BLOCKS * C::TILE_N / 2 + OPERANDS + 56 > EVEN && EVEN < 256;
  static constexpr int PRODUCER = C::GATHERS && !(C::FP8_TOKENS && C::TRANSPOSED) ? 56 : 40;
  static constexpr int CONSUMER = EVEN + (EVEN - PRODUCER) / C::WARPGROUPS / 8 * 8;
};

// Runs a tile's K loop on the first N columns, from row `m` of the M side.
template <class C, int N>
__device__ void multiply(Accumulators<C>& acc, Ring<C>& ring, const Problem& problem, int m) {
  if constexpr (W4A8<C>) {
    multiply_fp8_from_registers<C, N>(acc, ring, problem, m);
  } else if constexpr (C::FP8_TOKENS) {
    multiply_fp8_transposed<C, N>(acc, ring, problem, m);
  } else if constexpr (C::Format::DECODED) {
    multiply_from_registers<C, N>(acc, ring, problem, m);
  } else {
    multiply_from_shared<C, N>(acc, ring, problem, m);
  }
}

template <class C>
__device__ void consume(const Problem& problem, const Tensors& tensors, Ring<C> ring, char* shared,
                        int warpgroup) {
  Queue<C> queue(problem, tensors.workspace);
  const int k_steps = C::k_steps(problem), m = warpgroup * C::GROUP_M;
  // A tile's first wgmma overwrites these. Declared per tile, ptxas would copy or serialize them.
  Accumulators<C> acc = {};
  for (Tile tile; queue.next_to_multiply(tile);) {
    Epilogue<C> epilogue(problem, tensors, shared + Memory<C>::STAGING, warpgroup, tile);
    if constexpr (C::TRANSPOSED) {
      with_width<C>(tile.rows, [&]<int N>() { multiply<C, N>(acc, ring, problem, m); });
    } else if constexpr (C::FP8_TOKENS) {
      multiply_fp8<C>(acc, ring, problem, tile.rows, warpgroup);
    } else if (epilogue.rows() > 0) {
      multiply<C, C::TILE_N>(acc, ring, problem, m);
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

// The producer's last two warps, one for each warpgroup. The others return false.
template <class C>
__device__ bool store_for_consumers(const Problem& problem, const Tensors& tensors, char* shared) {
  if constexpr (C::HANDS_OVER) {
    static_assert(!C::GEMM1 && !SCALE_THREADS<C> && C::WARPGROUPS == 2, "they must be spare");
    const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x % WARPGROUP / 32, 0) - 2;
    if (warpgroup < 0) return false;
    Queue<C> queue(problem, tensors.workspace);
    for (Tile tile; queue.next(tile);) {
      Epilogue<C>(problem, tensors, shared + Memory<C>::STAGING, warpgroup, tile).take_over();
    }
  }
  return C::HANDS_OVER;
}

template <class C> using Tokens = std::conditional_t<C::GATHERS, const void*, CUtensorMap>;

template <class C>
__device__ void run(const CUtensorMap& weights, const Tokens<C>& tokens, const Tensors& tensors,
                    const Problem& problem) {
  extern __shared__ __align__(1024) char shared[];
  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
  const Ring<C> ring(shared);
  if (threadIdx.x == 0) ring.init_barriers(PRODUCER_ARRIVALS<C>);
  if (threadIdx.x == 32) prefetch(weights);
  if (threadIdx.x / 32 == 2) Queue<C>::init_barriers();
  C::CLUSTER > 1 ? sync_cluster() : __syncthreads();

  // GEMM1 waits first, so the kernels after it may read the routing without waiting.
  if (C::GEMM1) wait_for_previous_kernel();
  let_next_kernel_start();

  if (warpgroup == C::WARPGROUPS) {
    if constexpr (Registers<C>::REBALANCE) give_up_registers<Registers<C>::PRODUCER>();
    if (!store_for_consumers<C>(problem, tensors, shared)) {
      produce(weights, tokens, problem, tensors, ring);
    }
    if (C::CLUSTER > 1) sync_cluster();  // the other block still arrives on this one's barriers
  } else {
    if constexpr (Registers<C>::REBALANCE) take_registers<Registers<C>::CONSUMER>();
    consume(problem, tensors, ring, shared, warpgroup);
    if (C::CLUSTER > 1) sync_cluster();
  }
}

template <class C>
  requires(C::CLUSTER == 1)
__global__ void __launch_bounds__(THREADS<C>, C::BLOCKS_PER_SM)
    gemm(const __grid_constant__ CUtensorMap weights, const __grid_constant__ Tokens<C> tokens,
         const __grid_constant__ Tensors tensors, const __grid_constant__ Problem problem) {
  run<C>(weights, tokens, tensors, problem);
}

// A kernel that states a cluster size is launched as clusters, even if that size is 1.
template <class C>
  requires(C::CLUSTER > 1)
__global__ void __launch_bounds__(THREADS<C>, C::BLOCKS_PER_SM) __cluster_dims__(C::CLUSTER)
    gemm(const __grid_constant__ CUtensorMap weights, const __grid_constant__ Tokens<C> tokens,
         const __grid_constant__ Tensors tensors, const __grid_constant__ Problem problem) {
  run<C>(weights, tokens, tensors, problem);
}

}  // namespace hopper
