// The layer's two products for a few tokens, where launches and latencies cost more than reading.
//
// Nothing is sorted: each slot multiplies one token by its expert, even if another slot has the
// same expert. Blocks share out strips, and a block's warps share out K, so that all SMs read
// however few the weight rows are. The second product also sums over a token's slots.
//
// The first routes, and the second fetches its first weights before it waits for the first. No
// block waits for another of its own kernel, so they cannot hang on a GPU that is shared.
#include "direct/places.cuh"
#include "direct/result.cuh"
#include "direct/stage.cuh"
#include "formats/all.cuh"

// The configuration. The warps take a block's steps in turn, and each has its own stages.
template <class Product, int BLOCK_WARPS, int RING> struct Direct : Product {
  static constexpr int WARPS = BLOCK_WARPS, STAGES = RING;
  static constexpr int WEIGHT_ROWS = STRIP;
  static constexpr bool ROW_SCALES = Product::Format::SCALING != Scaling::none;
  using StripCopier = typename Product::Format::template StripCopier<Direct>;
};

namespace direct {

constexpr int ROUND = 16;  // outputs, of one strip each, that are finished at once

template <class C> struct Shared {
  char stages[C::WARPS][C::STAGES][Stage<C>::BYTES];
  float sums[C::WARPS][ROUND * STRIP];
  Slot local[MAX_SLOTS];
  Outline first_steps[C::STAGES * C::WARPS];
  int steps, outputs;
};

// Two blocks of one product on an SM would take twice as long as the rest. So each asks for over
// half of the largest SM that its target runs on: the 228 KiB of 9.0 and 10.x, or 8.0's 164.
#if __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
constexpr int OVER_HALF = 115 * 1024;
#else
constexpr int OVER_HALF = 83 * 1024;
#endif

template <class C>
constexpr int SHARED_BYTES = sizeof(Shared<C>) > OVER_HALF ? sizeof(Shared<C>) : OVER_HALF;

// `find_slots(local)` is `choose_slots` or `load_slots`.
template <class C, class FindSlots>
__device__ __forceinline__ void run(const void* weights, const void* tokens, const Tensors& tensors,
                                    const Problem& problem, FindSlots find_slots) {
  constexpr int STAGES = C::STAGES;
  static_assert(ROUND * STRIP <= C::WARPS * 32);
  extern __shared__ __align__(128) char memory[];
  Shared<C>& shared = *reinterpret_cast<Shared<C>*>(memory);
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const auto clear_sums = [&] {
    for (int i = lane; i < ROUND * STRIP; i += 32) shared.sums[warp][i] = 0;
  };

  // A share is seldom needed again, so it is worked out each time, and holds no registers.
  const auto share_of = [&](int count) { return Share<C>(problem, kept(count)); };
  // The last warps do this for the whole block, while the first find the slots.
  const auto outline = [&](int count) {
    const int index = C::WARPS * 32 - 1 - threadIdx.x;
    if (index >= STAGES * C::WARPS) return;
    const Share<C> share = share_of(count);
    if (index == 0) shared.steps = share.steps(), shared.outputs = share.outputs();
    if (share.steps()) shared.first_steps[index] = outline_of(index, share, problem);
  };
  int count = problem.slots.tokens * problem.top_k;
  outline(count);
  clear_sums();
  const typename C::StripCopier copier(problem, tensors);
  const unsigned lane_scale = C::ROW_SCALES ? kept(Stage<C>::lane_scale(problem)) : 0;
  const bool gaps = find_slots(shared.local);
  if (C::GEMM1) wait_for_previous_kernel();
  if (__builtin_expect(__syncthreads_or(gaps), false)) {
    outline(count = close_gaps(shared.local, count));
    __syncthreads();
  }
  const int steps = ceil_div(__shfl_sync(ALL_LANES, shared.steps, 0) - warp, C::WARPS);
  if (C::GEMM1) let_next_kernel_start();
  Places<C> places(problem, tensors, shared.local);
  if (steps) places.take(shared.first_steps[warp + lane % STAGES * C::WARPS]);

  const auto stage = [&](unsigned index) {
    return Stage<C>(shared.stages[warp][index % STAGES], problem, tensors);
  };
  const auto copy_weights = [&](int index, const Place& place) {
    copier.copy(stage(index).weights(), static_cast<const char*>(weights), place.weights);
    stage(index).copy_row_scale((lane < 8 ? place.scales[0] : place.scales[1]) + lane_scale);
  };
  const auto copy_token = [&](int index, const Place& place) {
    stage(index).copy_token(static_cast<const uint4*>(tokens) + place.token, place.weights.depth);
  };
  Place ahead[STAGES] = {};  // of the steps that are on their way
#pragma unroll
  for (int s = 0; s < STAGES; ++s) {
    if (s < steps) copy_weights(s, ahead[s] = places.at(s));
    if (s < steps && C::GEMM1) copy_token(s, ahead[s]);
    if (C::GEMM1) commit_copies();
  }
  const int output = threadIdx.x / STRIP;
  Result<C> result(problem, tensors, shared.local);
  const auto prepare_result = [&](int first) {
    const bool own = output < min(ROUND, shared.outputs - first);
    if (own) result.aim(share_of(count).output(first + output));
    return own;
  };
  bool finishes = prepare_result(0);
  float input_scale = 0;
  if constexpr (!C::GEMM1) {
    wait_for_previous_kernel();
#pragma unroll
    for (int s = 0; s < STAGES; ++s) {
      if (s < steps) copy_token(s, ahead[s]);
      commit_copies();
    }
  } else if constexpr (C::FP8_TOKENS) {
    input_scale =
        largest_scale(tensors.input_scales, problem.input_scale_type, problem.slots.local_experts);
  }

  for (int first = 0, index = 0;;) {
#pragma unroll 1
    for (; index < steps && __all_sync(ALL_LANES, ahead[0].output < first + ROUND); ++index) {
      const int next = index + STAGES;
      if (index % 32 == 0 && next < steps) {
        places.take(outline_of(warp + (next + lane) * C::WARPS, share_of(count), problem));
      }
      wait_for_copies<STAGES - 1>();
      __syncwarp();
      const float2 sums = stage(index).multiply(C::GEMM1 ? input_scale : ahead[0].input_scale);
      if (lane % 4 < 2) {
        shared.sums[warp][(ahead[0].output - first) * STRIP + lane / 4 + lane % 4 * 8] +=
            ahead[0].weight * (lane % 4 ? sums.y : sums.x);
      }
      __syncwarp();
#pragma unroll
      for (int s = 1; s < STAGES; ++s) ahead[s - 1] = ahead[s];
      if (next < steps) {
        copy_weights(next, ahead[STAGES - 1] = places.at(index));
        copy_token(next, ahead[STAGES - 1]);
      }
      commit_copies();
    }
    __syncthreads();
    if (finishes) {
      float sum = 0;
#pragma unroll
      for (const auto& of_warp : shared.sums) sum += of_warp[threadIdx.x];
      result.store(sum, count, [&] { return share_of(count).output(first + output); });
    }
    if ((first += ROUND) >= shared.outputs) break;
    __syncthreads();
    clear_sums();
    finishes = prepare_result(first);
  }
}

template <class C>
  requires(C::GEMM1)
__global__ void __launch_bounds__(C::WARPS * 32, 1)
    gemv(const void* weights, const void* tokens, const __grid_constant__ Tensors tensors,
         const __grid_constant__ Problem problem, const __grid_constant__ ChoiceTensors given,
         const __grid_constant__ Choices choices,
         const __grid_constant__ PlacementTensors placing) {
  run<C>(weights, tokens, tensors, problem, [&](Slot* local) {
    return choose_slots<C::WARPS>(local, choices, given, placing, problem, tensors.workspace);
  });
}

template <class C>
  requires(!C::GEMM1)
__global__ void __launch_bounds__(C::WARPS * 32, 1)
    gemv(const void* weights, const void* tokens, const __grid_constant__ Tensors tensors,
         const __grid_constant__ Problem problem) {
  let_next_kernel_start();
  run<C>(weights, tokens, tensors, problem,
         [&](Slot* local) { return load_slots(local, problem, tensors.workspace); });
}

}  // namespace direct
