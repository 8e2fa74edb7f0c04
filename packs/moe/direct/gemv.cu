// The layer's two products for a few tokens, where launches and latencies cost more than reading.
//
// Nothing is sorted: each slot multiplies one token by its expert, even if another slot has the
// same expert. Blocks share out strips of 16 weight rows, and a block's warps share out K, so that
// all SMs read however few the rows are. The second product also sums over a token's slots.
#include "direct/places.cuh"
#include "gemm/activation.cuh"

constexpr int THREADS = WARPS * 32;
constexpr int ROUND = 16;  // outputs, of one strip each, that are finished at once

static_assert(ROUND * STRIP <= THREADS);

struct Shared {
  char stages[WARPS][STAGES][Stage::BYTES];
  float sums[WARPS][ROUND * STRIP];
  Slot local[MAX_SLOTS];
};

// Two blocks on one SM would take twice as long as the rest, so there must be no room for that.
static_assert(sizeof(Shared) > 114 * 1024);
extern "C" __device__ const unsigned shared_bytes = sizeof(Shared);

__device__ float bias_of(const Problem& problem, const Tensors& tensors, int expert,
                         WeightRow row) {
  return load_float(tensors.bias, problem.bias_type, problem.bias_strides.of(expert, row));
}

// Sixteen neighbouring threads call this, each with one row's sum.
__device__ void finish(float sum, int output, const Share& share, const Slot* local, int count,
                       const Problem& problem, const Tensors& tensors) {
  const WeightRow row =
      weight_row(share.strip_of(output) * STRIP + threadIdx.x % STRIP, problem.gated);
  const bool exists = row.channel < problem.channels;
  T* out = static_cast<T*>(tensors.out) + row.channel;
  if constexpr (GEMM1) {
    const Slot slot = share.slot_of(output);
    if (tensors.bias && exists) sum += bias_of(problem, tensors, slot.expert, row);
    const float up = __shfl_xor_sync(0xffffu << (threadIdx.x & STRIP), sum, STRIP / 2);
    if (!exists || row.half != problem.up_first) return;
    out[int64_t{slot.index} * problem.channels] =
        problem.activation.plain_swiglu ? Swiglu()(sum, up)
                                        : AnyActivation(problem, tensors, slot.expert)(sum, up);
  } else if (exists) {
    const int token = share.token_of(output);
    for (const Slot* slot = local; tensors.bias && slot < local + count; ++slot) {
      if (slot->token == token) sum += slot->weight * bias_of(problem, tensors, slot->expert, row);
    }
    out[int64_t{token} * problem.channels] = sum;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    gemv(const char* weights, const uint4* tokens, void* ids, void* slot_weights,
         const __grid_constant__ Tensors tensors, const __grid_constant__ Slots slots,
         const __grid_constant__ Problem problem) {
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  for (int i = lane; i < ROUND * STRIP; i += 32) shared.sums[warp][i] = 0;

  // The first product waits first, so the second may read the slots and its weights at once.
  if (GEMM1) wait_for_previous_kernel();
  let_next_kernel_start();
  const int count = find_local(shared.local, slots, ids, slot_weights, problem);
  const Share share(problem, shared.local, count, slots.tokens);
  Places places(share, problem, warp);
  const int steps = places.count();

  const auto stage = [&](unsigned index) { return Stage(shared.stages[warp][index % STAGES]); };
  const auto copy_weights = [&](int index, const Place& place) {
    const int channels = problem.channels - (place.strip * STRIP >> problem.gated);
    const char* strip = weights + uint64_t{place.weights} * 16;
    stage(index).copy_weights(strip, problem, place.depth, channels, place.strip & 3);
    if (ROW_SCALES) {
      const float* scales = tensors.weight_scales;
      stage(index).copy_row_scales(scales + place.scales[0], scales + place.scales[1],
                                   problem.weight_scales);
    }
  };
  Place ahead[STAGES] = {};  // of the steps that are on their way
  const auto copy = [&](int index, Place& place, bool with_weights) {
    if (index < steps) {
      if (with_weights) copy_weights(index, place = places.at(index));
      stage(index).copy_token(tokens + place.token, place.depth);
    }
    commit_copies();
  };
  if constexpr (!GEMM1) {
#pragma unroll
    for (int s = 0; s < STAGES; ++s) {
      if (s < steps) copy_weights(s, ahead[s] = places.at(s));
    }
    wait_for_previous_kernel();
  }
#pragma unroll
  for (int s = 0; s < STAGES; ++s) copy(s, ahead[s], GEMM1);

  int index = 0;
  for (int first = 0; first < share.outputs(); first += ROUND) {
#pragma unroll 1
    for (; index < steps && __all_sync(ALL_LANES, ahead[0].output < first + ROUND); ++index) {
      wait_for_copies<STAGES - 1>();
      __syncwarp();
      const float* fixed = tensors.fixed_scales;
      const float2 sums = stage(index).multiply(fixed ? fixed + ahead[0].fixed_scale : nullptr);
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
