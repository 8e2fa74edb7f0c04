// Starts the sort from experts and weights that the caller has chosen, one warp to a token.
#pragma once

#include "routing/counts.cuh"
#include "routing/input.cuh"

__device__ __forceinline__ void assign_chunk(
    const void* topk_ids, int id_bytes, const void* topk_weights, FloatType weights_type,
    void* workspace, const Sort& sort, const Placement& placement, const PlacementTensors& placing,
    const InputTensors& hidden_states, const Input& input, int identities) {
  let_next_kernel_start();
  if (blockIdx.x >= sort.chunks) {
    wait_for_previous_kernel();
    return InputConverter(input, hidden_states, sort).run(sort, workspace);
  }
  const ExpertCounts counts(placement, placing);
  const Placer placer(placement, placing, sort.top_k, sort.local_experts);
  Sorter sorter(sort, workspace);
  const int lane = threadIdx.x % 32;
  wait_for_previous_kernel();
  for (int token = sorter.first_token() + threadIdx.x / 32; token < sorter.end_token();
       token += SORT_WARPS) {
    const int given = token * placer.chosen() + min(lane, placer.chosen() - 1);
    const int64_t expert = load_id(topk_ids, id_bytes, given);
    const float weight = load_float(topk_weights, weights_type, given);
    const auto slot =
        placer.place(token, placer.is_real(token), expert, weight, identities, counts.own());
    if (lane < sort.top_k) sorter.record(token * sort.top_k + lane, slot.local, slot.weight);
  }
  counts.finish();
  sorter.finish_counting();
}
