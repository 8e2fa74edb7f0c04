// The end of GEMM1's epilogue, for sums that an adapter has added to. It has that GEMM's arguments.
#include "common/fp8.cuh"
#include "gemm/activation.cuh"
#include "lora/span.cuh"

// Given terms for each slot's sums, with the halves apart and in the weights' order.
struct Deltas {
  const void* data;  // or null
  int64_t slot;      // elements
};

template <class Function> __device__ Chunk apply(Function function, const Chunk (&halves)[2]) {
  Chunk results;
#pragma unroll
  for (int c = 0; c < 8; ++c) {
    results.values[c] = function(halves[0].values[c], halves[1].values[c]);
  }
  return results;
}

// Writes GEMM2's input, and the same in 16 bits to `tensors.out`. Block (x, y) takes a share of
// tile x, and each half of a warp 128 channels of a row at a time.
template <class T>
__global__ void __launch_bounds__(LORA_THREADS)
    activate(int64_t sums_offset, const __grid_constant__ Deltas deltas,
             const __grid_constant__ SortedRows sorted, const __grid_constant__ Tensors tensors,
             const __grid_constant__ Problem problem) {
  let_next_kernel_start();
  void* workspace = tensors.workspace;
  const Span span = span_of(sorted, workspace, blockIdx.x);
  const AnyActivation any(problem, tensors, span.expert);
  const float fixed_scale = input_scale_of(problem, tensors, span.expert);
  const int groups = ceil_div(problem.channels, FP8_GROUP), items = span.rows * groups;
  const int thread = blockIdx.y * LORA_THREADS + threadIdx.x;
  const int step = gridDim.y * LORA_THREADS / GROUP_LANES;
  wait_for_previous_kernel();
  for (int first = thread / 32 * 2; first < items; first += step) {
    const int item = first + thread / GROUP_LANES % 2, group = item % groups;
    const int row = span.first_row + item / groups;
    const int channel = group * FP8_GROUP + thread % GROUP_LANES * 8;
    const int64_t element = int64_t{row} * problem.channels + channel;
    const bool live = item < items && channel < problem.channels;
    Chunk halves[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!live || half > problem.gated) continue;
      const uint4* sums = at_offset<uint4>(workspace, sums_offset) + (element / 8 << problem.gated);
      uint4 given{};
      if (deltas.data) {
        const int64_t start = slot_of(sorted, workspace, row) * deltas.slot + channel;
        const int later = (half ^ problem.up_first) * problem.channels;
        given = *at_offset<uint4>(deltas.data, (start + later) * sizeof(T));
      }
      const Chunk own = unpack_chunk<T>(__ldcg(sums + half)), more = unpack_chunk<T>(given);
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        halves[half].values[c] = own.values[c] * (1 / SUMS_GAIN) + more.values[c];
      }
    }
    const Activation& f = problem.activation;
    const uint4 bits = pack_chunk<T>(f.plain_swiglu ? apply(Swiglu(), halves)
                                     : f.situ       ? apply(Situ{f}, halves)
                                                    : apply(any, halves));
    if (live) *at_offset<uint4>(tensors.out, problem.out_offset + element * sizeof(T)) = bits;
    if (!problem.requantize.wanted) {
      if (live) *at_offset<uint4>(workspace, element * sizeof(T)) = bits;
      continue;
    }
    const Fp8Chunk result = quantize_chunk(unpack_chunk<T>(live ? bits : uint4{}), fixed_scale);
    if (live) *at_offset<uint2>(workspace, element) = result.codes;
    if (live && thread % GROUP_LANES == 0) {
      const int64_t index = int64_t{group} * problem.requantize.rows + row;
      at_offset<float>(workspace, problem.requantize.scales)[index] = result.scale;
    }
  }
}
