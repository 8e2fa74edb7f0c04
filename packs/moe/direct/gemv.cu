// The layer's two products for a few tokens, where launches and latencies cost more than reading.
//
// Nothing is sorted: each slot multiplies one token by its expert, even if another slot has the
// same expert. Blocks share out strips, and a block's warps share out K, so that all SMs read
// however few the weight rows are. The second product also sums over a token's slots.
#include "direct/places.cuh"
#include "direct/stage.cuh"
#include "formats/all.cuh"
#include "gemm/activation.cuh"

// The configuration. The warps take a block's steps in turn, and each has its own stages.
//
// FP8's rarer scales have kernels of their own. With a second copy of the code in one kernel, a
// layer is a tenth slower even when that copy never runs.
template <class Product, int BLOCK_WARPS, int RING, bool CONVERTS_SCALES> struct Direct : Product {
  static constexpr int WARPS = BLOCK_WARPS, STAGES = RING, WEIGHT_ROWS = STRIP;
  static constexpr bool ROW_SCALES = Product::Format::SCALING != Scaling::none;
  static constexpr bool PLAIN_SCALES = !CONVERTS_SCALES;  // they are FP32, with no factors
  using StripCopier = typename Product::Format::template StripCopier<Direct>;
};

namespace direct {

constexpr int ROUND = 16;  // outputs, of one strip each, that are finished at once

template <class C> struct Shared {
  char stages[C::WARPS][C::STAGES][Stage<C>::BYTES];
  float sums[C::WARPS][ROUND * STRIP];
  Slot local[MAX_SLOTS];
};

template <class C> constexpr int SHARED_BYTES = sizeof(Shared<C>);

// Sixteen neighbouring threads call this, each with one weight row's sum.
template <class C>
__device__ void finish(float sum, int output, const Share<C>& share, const Slot* local, int count,
                       const Problem& problem, const Tensors& tensors) {
  const int row = share.strip_of(output) * STRIP + threadIdx.x % STRIP;
  const bool exists = row < problem.weight_rows();
  auto* out = static_cast<typename C::T*>(tensors.out);
  if constexpr (C::GEMM1) {
    const Slot slot = share.slot_of(output);
    if (tensors.bias && exists) sum += bias_of<C>(problem, tensors, slot.expert, row);
    const float up = __shfl_xor_sync(0xffffu << (threadIdx.x & STRIP), sum, STRIP / 2);
    if (!exists || weight_row(row, problem.gated).half != problem.up_first) return;
    out[int64_t{slot.index} * problem.channels +
        problem.order<C>().channel_of(row, problem.gated)] =
        problem.activation.plain_swiglu ? Swiglu()(sum, up)
        : problem.activation.situ       ? Situ{problem.activation}(sum, up)
                                        : AnyActivation(problem, tensors, slot.expert)(sum, up);
  } else if (exists) {
    const int token = share.token_of(output);
    for (const Slot* slot = local; tensors.bias && slot < local + count; ++slot) {
      if (slot->token != token) continue;
      sum += slot->weight * bias_of<C>(problem, tensors, slot->expert, row);
    }
    out[int64_t{token} * problem.channels + row] = sum;
  }
}

template <class C>
__global__ void __launch_bounds__(C::WARPS * 32, 1)
    gemv(const void* weights, const void* tokens, const __grid_constant__ Tensors tensors,
         const __grid_constant__ Problem problem) {
  constexpr int STAGES = C::STAGES;
  static_assert(ROUND * STRIP <= C::WARPS * 32);
  // Two blocks on one SM would take twice as long as the rest, so there must be no room for that.
  static_assert(SHARED_BYTES<C> > 114 * 1024);
  extern __shared__ __align__(128) char memory[];
  Shared<C>& shared = *reinterpret_cast<Shared<C>*>(memory);
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  for (int i = lane; i < ROUND * STRIP; i += 32) shared.sums[warp][i] = 0;

  // The first product waits first, so the second may read the slots and its weights at once.
  if (C::GEMM1) wait_for_previous_kernel();
  let_next_kernel_start();
  const Choice choice = load_choice(problem, tensors);
  // These are worked out while the slots are on their way.
  const typename C::StripCopier copier(problem, tensors);
  const unsigned lane_scale = C::ROW_SCALES ? kept(Stage<C>::lane_scale(problem)) : 0;
  const int count = list_local(shared.local, choice, problem);
  const Share<C> share(problem, shared.local, count);
  Places<C> places(share, problem, tensors, warp);
  const int steps = places.count();

  const auto stage = [&](unsigned index) {
    return Stage<C>(shared.stages[warp][index % STAGES], problem, tensors);
  };
  const auto copy_weights = [&](int index, const Place& place) {
    copier.copy(stage(index).weights(), static_cast<const char*>(weights), place.weights);
    stage(index).copy_row_scale((lane < 8 ? place.scales[0] : place.scales[1]) + lane_scale);
  };
  Place ahead[STAGES] = {};  // of the steps that are on their way
  const auto copy = [&](int index, Place& place, bool with_weights) {
    if (index < steps) {
      if (with_weights) copy_weights(index, place = places.at(index));
      stage(index).copy_token(static_cast<const uint4*>(tokens) + place.token, place.weights.depth);
    }
    commit_copies();
  };
  if constexpr (!C::GEMM1) {
#pragma unroll
    for (int s = 0; s < STAGES; ++s) {
      if (s < steps) copy_weights(s, ahead[s] = places.at(s));
    }
    wait_for_previous_kernel();
  }
#pragma unroll
  for (int s = 0; s < STAGES; ++s) copy(s, ahead[s], C::GEMM1);

  float input_scale = 0;
  if constexpr (C::FP8_TOKENS && C::GEMM1) {
    input_scale =
        largest_scale(tensors.input_scales, problem.input_scale_type, problem.slots.local_experts);
  }
  int index = 0;
  for (int first = 0; first < share.outputs(); first += ROUND) {
#pragma unroll 1
    for (; index < steps && __all_sync(ALL_LANES, ahead[0].output < first + ROUND); ++index) {
      if constexpr (C::FP8_TOKENS && !C::GEMM1) {
        input_scale = input_scale_of(problem, tensors, ahead[0].weights.expert);
      }
      wait_for_copies<STAGES - 1>();
      __syncwarp();
      const float2 sums = stage(index).multiply(input_scale);
      if (lane % 4 < 2) {
        shared.sums[warp][(ahead[0].output - first) * STRIP + lane / 4 + lane % 4 * 8] +=
            ahead[0].weight * (lane % 4 ? sums.y : sums.x);
      }
      __syncwarp();
#pragma unroll
      for (int s = 1; s < STAGES; ++s) ahead[s - 1] = ahead[s];
      copy(index + STAGES, ahead[STAGES - 1], true);
    }
    __syncthreads();
    if (const int output = threadIdx.x / STRIP; output < min(ROUND, share.outputs() - first)) {
      float sum = 0;
#pragma unroll
      for (auto& of_warp : shared.sums) sum += of_warp[threadIdx.x], of_warp[threadIdx.x] = 0;
      finish(sum, first + output, share, shared.local, count, problem, tensors);
    }
    __syncthreads();
  }
}

}  // namespace direct
