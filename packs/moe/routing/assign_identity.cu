// Given ids, of which the last `identities` are experts that give back their input.
#include "routing/assign.cuh"

extern "C" __global__ void __launch_bounds__(SORT_THREADS)
    assign_identity(const void* topk_ids, int id_bytes, const void* topk_weights,
                    FloatType weights_type, void* workspace, const __grid_constant__ Sort sort,
                    const __grid_constant__ Placement placement,
                    const __grid_constant__ PlacementTensors placing,
                    const __grid_constant__ InputTensors hidden_states,
                    const __grid_constant__ Input input, int identities) {
  assign_chunk(topk_ids, id_bytes, topk_weights, weights_type, workspace, sort, placement, placing,
               hidden_states, input, identities);
}
