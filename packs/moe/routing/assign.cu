// Given ids, for experts that all have weights.
#include "routing/assign.cuh"

extern "C" __global__ void __launch_bounds__(SORT_THREADS)
    assign(const void* topk_ids, int id_bytes, const void* topk_weights, FloatType weights_type,
           void* workspace, const __grid_constant__ Sort sort,
           const __grid_constant__ Placement placement,
           const __grid_constant__ PlacementTensors placing,
           const __grid_constant__ InputTensors hidden_states,
           const __grid_constant__ Input input) {
  assign_chunk(topk_ids, id_bytes, topk_weights, weights_type, workspace, sort, placement, placing,
               hidden_states, input, 0);
}
