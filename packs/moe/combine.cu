// Sums each token's expert rows in FP32 and in slot order, so that results repeat bit for bit.
#include "common/numbers.cuh"
#include "common/ptx.cuh"

using T = VARIANT_DTYPE;
constexpr int THREADS = 128;
constexpr int BATCH = 8;  // rows in flight per thread

// The int64_t members are byte offsets into the workspace.
struct Combine {
  int top_k, hidden;
  bool weighted;  // false where the weights have scaled the input
  int64_t expert_rows, slot_rows, slot_weights;
};

// The whole warp calls this. Lane j holds the row and the weight of slot j.
__device__ void sum_chunk(T* out, const T* rows, int channel, int own_row, float own_weight,
                          const Combine& shape) {
  float2 sums[4] = {};
  for (int base = 0; base < shape.top_k; base += BATCH) {
    uint4 parts[BATCH];
    float weights[BATCH];
#pragma unroll
    for (int j = 0; j < BATCH; ++j) {
      const int64_t row = __shfl_sync(ALL_LANES, own_row, base + j);
      const float weight = __shfl_sync(ALL_LANES, own_weight, base + j);
      const bool live = row >= 0 && channel < shape.hidden;
      weights[j] = live ? weight : 0.0f;
      parts[j] = live ? __ldcg(reinterpret_cast<const uint4*>(rows + row * shape.hidden)) : uint4{};
    }
#pragma unroll
    for (int j = 0; j < BATCH; ++j) {
      const uint32_t pairs[4] = {parts[j].x, parts[j].y, parts[j].z, parts[j].w};
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        const float2 pair = unpack_pair<T>(pairs[p]);
        sums[p] = {fmaf(weights[j], pair.x, sums[p].x), fmaf(weights[j], pair.y, sums[p].y)};
      }
    }
  }
  if (channel >= shape.hidden) return;
  const auto packed = [&](int p) { return pack_pair<T>(sums[p].x, sums[p].y); };
  *reinterpret_cast<uint4*>(out) = {
      packed(0), packed(1), packed(2), packed(3)};
}

// Block (x, y) takes token x, and each of its threads eight channels at a time.
extern "C" __global__ void __launch_bounds__(THREADS)
    combine(void* workspace, T* out, const __grid_constant__ Combine shape) {
  let_next_kernel_start();
  // The routing was complete before GEMM1 let GEMM2 start, so it can be read before the wait.
  const int lane = threadIdx.x % 32, slot = blockIdx.x * shape.top_k + lane;
  int own_row = -1;
  float own_weight = 1.0f;
  if (lane < shape.top_k) {
    own_row = __ldcg(at_offset<int>(workspace, shape.slot_rows) + slot);
    if (shape.weighted) own_weight = __ldcg(at_offset<float>(workspace, shape.slot_weights) + slot);
  }
  const T* rows = at_offset<T>(workspace, shape.expert_rows);
  out += int64_t{blockIdx.x} * shape.hidden;
  wait_for_previous_kernel();
  for (int first = blockIdx.y * THREADS * 8; first < shape.hidden; first += gridDim.y * THREADS * 8) {
    const int channel = first + threadIdx.x * 8;
    sum_chunk(out + channel, rows + channel, channel, own_row, own_weight, shape);
  }
}
