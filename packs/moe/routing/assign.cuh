// Starts the sort from experts and weights that the caller has chosen, one warp to a token.
#pragma once

#include "routing/input.cuh"
#include "routing/placement.cuh"

__device__ __forceinline__ void assign_chunk(
    const void* topk_ids, int id_bytes, const void* topk_weights, FloatType weights_type,
    void* workspace, const Sort& sort, const Placement& placement, const PlacementTensors& placing,
    const InputTensors& hidden_states, const Input& input, int identities) {
  let_next_kernel_start();
  if (blockIdx.x >= sort.chunks) {
    wait_for_previous_kernel();
    return InputConverter(input, hidden_states, sort).run(sort, workspace);
  }
  const Placer placer(placement, placing, sort);
  Sorter sorter(sort, workspace);
  const int lane = min(int(threadIdx.x % 32), placer.chosen() - 1);
  wait_for_previous_kernel();
  for (int token = sorter.first_token() + threadIdx.x / 32; token < sorter.end_token();
       token += SORT_WARPS) {
    const int given = token * placer.chosen() + lane;
    const int64_t expert = load_id(topk_ids, id_bytes, given);
    const float weight = load_float(topk_weights, weights_type, given);
    placer.place(sorter, token, placer.is_real(token), expert, weight, identities);
  }
  placer.finish();
  sorter.finish_counting();
}
