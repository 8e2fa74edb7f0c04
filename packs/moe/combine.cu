// Sums each token's expert rows in FP32 and in slot order, so that results repeat bit for bit.
#include "common/numbers.cuh"
#include "common/ptx.cuh"
#include "common/row_weight.cuh"
#include "routing/identity.cuh"

constexpr int THREADS = 128;
constexpr int BATCH = 8;  // rows in flight per thread
constexpr int LINE = 128, LINE_LANES = LINE / 16;

struct Combine {
  int top_k, hidden;
  bool weighted;                                 // false where the weights have scaled the input
  int64_t expert_rows, slot_rows, slot_weights;  // byte offsets into the workspace
  bool discard;
};

// A token's slots. Lane j holds slot j, and the whole warp makes each call.
template <class T> class Slots {
 public:
  __device__ Slots(void* workspace, const Combine& shape)
      : shape_(shape), rows_(at_offset<T>(workspace, shape.expert_rows)) {
    const int lane = threadIdx.x % 32, slot = blockIdx.x * shape.top_k + lane;
    if (lane >= shape.top_k) return;
    row_ = __ldcg(at_offset<int>(workspace, shape.slot_rows) + slot);
    if (shape.weighted) weight_ = __ldcg(at_offset<float>(workspace, shape.slot_weights) + slot);
    if constexpr (SPLITS_WEIGHTS<T>) weight_ *= inverse(early_part(weight_));
  }

  __device__ Chunk sum(int channel) const {
    Chunk sums{};
    for (int base = 0; base < shape_.top_k; base += BATCH) {
      uint4 parts[BATCH];
      float weights[BATCH];
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        const int64_t row = __shfl_sync(ALL_LANES, row_, base + j);
        const float weight = __shfl_sync(ALL_LANES, weight_, base + j);
        const bool live = row >= 0 && channel < shape_.hidden;
        weights[j] = live ? weight : 0.0f;
        parts[j] = live ? __ldcg(at(row, channel)) : uint4{};
      }
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        const Chunk part = unpack_chunk<T>(parts[j]);
#pragma unroll
        for (int c = 0; c < 8; ++c) {
          sums.values[c] = fmaf(weights[j], part.values[c], sums.values[c]);
        }
      }
    }
    return sums;
  }

  // Drops the rows from L2, and with that their data. Otherwise L2 would write them back to memory,
  // a little at a time, which slows later reads far more than their size would. It takes only lines
  // that this warp has read whole, since another may still need the rest.
  __device__ void discard(int channel) const {
    const bool whole =
        threadIdx.x % 32 + LINE_LANES <= 32 && channel + LINE_LANES * 8 <= shape_.hidden;
    __syncwarp();
    for (int j = 0; j < shape_.top_k; ++j) {
      const int64_t row = __shfl_sync(ALL_LANES, row_, j);
      if (whole && row >= 0 && reinterpret_cast<uintptr_t>(at(row, channel)) % LINE == 0) {
        asm volatile("discard.global.L2 [%0], 128;" ::"l"(at(row, channel)) : "memory");
      }
    }
  }

 private:
  __device__ const uint4* at(int64_t row, int channel) const {
    return reinterpret_cast<const uint4*>(rows_ + row * shape_.hidden + channel);
  }

  const Combine& shape_;
  const T* rows_;
  int row_ = -1;
  float weight_ = 1.0f;
};

// Block (x, y) takes token x, and each of its threads eight channels at a time.
template <class T, class More>
__device__ __forceinline__ void combine_token(void* workspace, T* out, const Combine& shape,
                                              More add_more) {
  // The routing was complete before GEMM1 let GEMM2 start, so it can be read before the wait.
  const Slots<T> slots(workspace, shape);
  out += int64_t{blockIdx.x} * shape.hidden;
  wait_for_previous_kernel();
  constexpr int SPAN = THREADS * 8;
  for (int first = blockIdx.y * SPAN; first < shape.hidden; first += gridDim.y * SPAN) {
    const int channel = first + threadIdx.x * 8;
    Chunk sums = slots.sum(channel);
    add_more(sums, channel);
    if (channel < shape.hidden) *reinterpret_cast<uint4*>(out + channel) = pack_chunk<T>(sums);
    if (shape.discard) slots.discard(channel);
  }
}

template <class T>
__global__ void __launch_bounds__(THREADS)
    combine(void* workspace, T* out, const __grid_constant__ Combine shape) {
  let_next_kernel_start();
  combine_token(workspace, out, shape, [](Chunk&, int) {});
}

// Also adds the token itself, times the weights of its slots with identity experts. `out` may be
// `tokens`, since a thread reads only what it is about to write.
template <class T>
__global__ void __launch_bounds__(THREADS)
    combine_identity(void* workspace, T* out, const __grid_constant__ Combine shape,
                     const T* tokens, int64_t token_stride) {
  let_next_kernel_start();
  const int lane = threadIdx.x % 32, slot = blockIdx.x * shape.top_k + lane;
  const bool mine = lane < shape.top_k &&
                    __ldcg(at_offset<int>(workspace, shape.slot_rows) + slot) == IDENTITY_ROW;
  float weight = mine ? __ldcg(at_offset<float>(workspace, shape.slot_weights) + slot) : 0.0f;
#pragma unroll
  for (int step = 16; step; step /= 2) weight += __shfl_xor_sync(ALL_LANES, weight, step);
  const bool any = __any_sync(ALL_LANES, mine);  // or a padding row's NaN would come through
  const char* token = reinterpret_cast<const char*>(tokens) + blockIdx.x * token_stride;
  combine_token(workspace, out, shape, [&](Chunk& sums, int channel) {
    if (!any || channel >= shape.hidden) return;
    const Chunk own = unpack_chunk<T>(__ldcg(reinterpret_cast<const uint4*>(token) + channel / 8));
#pragma unroll
    for (int c = 0; c < 8; ++c) sums.values[c] = fmaf(weight, own.values[c], sums.values[c]);
  });
}
