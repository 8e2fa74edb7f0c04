// The router's product for a few tokens: logits[token, expert] = x[token] . weight[expert] + bias.
//
// Its time is one trip to memory, so each expert has a block and all loads are in flight at once.
// A token's sums do not depend on its batch.
#include "common/numbers.cuh"
#include "common/ptx.cuh"

using f32 = float;  // as pack.toml names it

namespace logits {

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr int TOKENS = 2;  // of a block
constexpr int BATCH = 4;   // chunks in flight for each thread and token

struct Problem {
  int tokens, hidden;
  int64_t token_stride, weight_stride;  // elements
  FloatType bias_type, out_type;
};

template <class T> struct RawChunk {
  uint4 bits[sizeof(T) / 2] = {};

  __device__ void load(const T* from) {
#pragma unroll
    for (int i = 0; i < sizeof(T) / 2; ++i) bits[i] = __ldcg(at_offset<uint4>(from, i * 16));
  }

  __device__ Chunk values() const {
    if constexpr (sizeof(T) == 2) {
      return unpack_chunk<T>(bits[0]);
    } else {
      return reinterpret_cast<const Chunk&>(bits);
    }
  }
};

// The grid is (tokens / TOKENS, experts).
template <class T, class Weight>
__global__ void __launch_bounds__(THREADS)
    project(void* out, const T* tokens, const Weight* weights, const void* bias,
            const __grid_constant__ Problem problem) {
  __shared__ float of_warps[TOKENS][WARPS];
  const int expert = blockIdx.y, first = blockIdx.x * TOKENS, own = threadIdx.x * 8;
  const Weight* row = weights + expert * problem.weight_stride;
  let_next_kernel_start();
  for (int k = own * 2; k < problem.hidden; k += THREADS * 16) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(row + k));
  }
  wait_for_previous_kernel();
  const float offset = bias ? load_float(bias, problem.bias_type, expert) : 0.0f;

  float sums[TOKENS] = {};
#pragma unroll 1
  for (int start = own; start < problem.hidden; start += BATCH * THREADS * 8) {
    RawChunk<Weight> w[BATCH];
    RawChunk<T> x[BATCH][TOKENS];
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      const int k = start + b * THREADS * 8;
      if (k < problem.hidden) w[b].load(row + k);
#pragma unroll
      for (int t = 0; t < TOKENS; ++t) {
        const T* token = tokens + (first + t) * problem.token_stride;
        if (k < problem.hidden && first + t < problem.tokens) x[b][t].load(token + k);
      }
    }
#pragma unroll
    for (int v = 0; v < BATCH * TOKENS; ++v) {
      const Chunk a = w[v / TOKENS].values(), b = x[v / TOKENS][v % TOKENS].values();
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[v % TOKENS] += a.values[i] * b.values[i];
    }
  }
#pragma unroll
  for (int t = 0; t < TOKENS; ++t) {
    const float sum = warp_sum(sums[t]);
    if (threadIdx.x % 32 == 0) of_warps[t][threadIdx.x / 32] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= TOKENS || first + threadIdx.x >= problem.tokens) return;
  float sum = offset;
#pragma unroll
  for (float part : of_warps[threadIdx.x]) sum += part;
  const int64_t index = int64_t{first + threadIdx.x} * gridDim.y + expert;
  if (problem.out_type == FloatType::f32) {
    static_cast<float*>(out)[index] = sum;
  } else {
    static_cast<T*>(out)[index] = sum;
  }
}

}  // namespace logits
