// Gives each row its own copy of its token, in FP8, for a GEMM1 that does not gather. It takes the
// place of the first kernel's conversion, and gives the same bits.
#include "routing/input.cuh"

constexpr int THREADS = 128;

// Block x takes token x. Lane j holds the row of slot j.
class Spreader : InputConverter {
 public:
  __device__ Spreader(void* workspace, const Sort& sort, int rows, const InputTensors& tensors,
                      const Input& input)
      : InputConverter(input, tensors, sort), workspace_(workspace), rows_(rows) {
    const int lane = threadIdx.x % 32;
    const int* slot_rows = at_offset<int>(workspace, sort.slot_rows) + blockIdx.x * sort.top_k;
    row_ = lane < sort.top_k ? __ldcg(slot_rows + lane) : -1;
    local_slots_ = __ballot_sync(ALL_LANES, row_ >= 0);
  }

  __device__ void run() const {
    if (!local_slots_) return;
    input_.source == Encoding::bf16 ? spread(Encoding::bf16) : spread(input_.source);
  }

 private:
  __device__ __forceinline__ void spread(Encoding from) const {
    constexpr int SPAN = THREADS * 8;
    for (int first = 0; first < input_.hidden; first += BATCH * SPAN) {
      const auto for_batch = [&](auto body) {
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
          const int channel = first + b * SPAN + threadIdx.x * 8;
          if (first + b * SPAN < input_.hidden) body(b, channel, channel < input_.hidden);
        }
      };
      uint4 raw[BATCH] = {};
      float scales[BATCH] = {};
      for_batch([&](int b, int channel, bool live) {
        if (!live) return;
        raw[b] = load(from, blockIdx.x, channel), scales[b] = scale_of(from, blockIdx.x, channel);
      });
      for_batch([&](int b, int channel, bool live) {
        const Fp8Chunk given{{raw[b].x, raw[b].y}, scales[b]};
        store_copies(from == Encoding::fp8
                         ? given
                         : quantize_chunk(decode(from, raw[b], scales[b]), fixed_scale_),
                     channel, live);
      });
    }
  }

  // The scales lie a column after another.
  __device__ void store_copies(const Fp8Chunk& chunk, int channel, bool live) const {
    float* column = at_offset<float>(workspace_, input_.converted_scales) +
                    int64_t{channel / FP8_GROUP} * rows_;
    for (unsigned left = local_slots_; left; left &= left - 1) {
      const int64_t row = __shfl_sync(ALL_LANES, row_, __ffs(left) - 1);
      if (!live) continue;
      *at_offset<uint2>(workspace_, input_.converted + row * input_.hidden + channel) = chunk.codes;
      if (threadIdx.x % GROUP_LANES == 0) column[row] = chunk.scale;
    }
  }

  void* workspace_;
  int rows_, row_;
  unsigned local_slots_;
};

// `rows` are those that the workspace has room for.
extern "C" __global__ void __launch_bounds__(THREADS)
    spread(void* workspace, const __grid_constant__ Sort sort, int rows,
           const __grid_constant__ InputTensors hidden_states,
           const __grid_constant__ Input input) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  Spreader(workspace, sort, rows, hidden_states, input).run();
}
