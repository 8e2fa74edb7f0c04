// The grouped GEMM for sm_80 and later, on cp.async and mma.sync. Each four warps stand in for a
// warpgroup, so the table and the epilogue are the same as Hopper's.
//
// All warps both copy and multiply. The copies run STAGES - 1 steps ahead, and go straight on from
// one tile to the next, so that memory stays busy during an epilogue.
#include "formats/all.cuh"
#include "gemm/epilogue.cuh"
#include "portable/multiply.cuh"
#include "portable/multiply_scaled.cuh"
#include "portable/schedule.cuh"

namespace portable {

// Takes `steps` steps on the first `width` tokens of the warpgroup's share.
template <class C>
__device__ void run_steps(Accumulators<Share<C>>& acc, Ring<C>& ring, Loader<C>& loader,
                          const Problem& problem, int steps, int width) {
  if (!width) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      ring.advance();
      loader.copy_weights(ring.spent());
      loader.copy_tokens(ring.spent());
    }
  } else if constexpr (SCALED<C>) {
    multiply_scaled<C>(acc, ring, loader, problem, steps, width);
  } else {
    with_width<Share<C>>(width,
                         [&]<int N>() { multiply<C, N>(acc, ring, loader, problem, steps); });
  }
}

template <class C>
__global__ void __launch_bounds__(THREADS<C>, C::BLOCKS_PER_SM)
    gemm(const void* weights, const void* tokens, const __grid_constant__ Tensors tensors,
         const __grid_constant__ Problem problem) {
  using S = Share<C>;
  static_assert(C::TRANSPOSED && C::CLUSTER == 1 && !C::FUSED_FINALIZE);
  static_assert(C::WARPGROUPS * Epilogue<S>::BYTES <= STAGE_BYTES<C>, "it borrows a stage");
  extern __shared__ __align__(128) char shared[];
  wait_for_previous_kernel();
  // If GEMM2 started early, its first blocks would crowd onto the SMs that GEMM1 leaves first.
  if (!C::GEMM1) let_next_kernel_start();

  constexpr int LEAD = C::STAGES - 1;
  const int k_steps = C::k_steps(problem);
  Schedule<C> schedule(problem, tensors.workspace);
  Ring<C> ring(shared_address(shared));
  Accumulators<S> acc = {};
  Tile tile = {};  // the one that is being multiplied, if it has rows
  for (bool more = true; more;) {
    Tile next;
    more = schedule.next(next);
    if (!more && !tile.rows) break;
    Loader<C> loader(weights, tokens, problem, tensors, next, more ? 0 : k_steps);
    // While `next` is copied, the tile before it ends, and then it begins. If K has fewer steps
    // than the lead, idle ones make up the difference.
#pragma unroll 1
    for (int ending = 1; ending >= !more; --ending) {
      const int steps = ending ? min(k_steps, LEAD) : abs(k_steps - LEAD);
      const bool idle = !ending && k_steps <= LEAD;
      run_steps<C>(acc, ring, loader, problem, steps, idle ? 0 : S::width(tile));
      if (!ending) break;
      if (tile.rows) {
        __syncthreads();
        Epilogue<S>(problem, tensors, shared + ring.full_offset(), warpgroup<C>(), S::of(tile))
            .run(acc);
        __syncwarp();  // or the compiler, unsure that the lanes have met, uses no uniform registers
      }
      for_values<S>([&](int i, int j, int r) { acc[i][j][r] = 0; });
      tile = next;
    }
  }
  wait_for_copies<0>();
}

}  // namespace portable
