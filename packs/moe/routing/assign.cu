// Starts the sort from experts and weights that the caller has chosen, one warp to a token.
#include "routing/input.cuh"
#include "routing/placement.cuh"

extern "C" __global__ void __launch_bounds__(SORT_THREADS)
    assign(const void* topk_ids, int id_bytes, const void* topk_weights, FloatType weights_type,
           void* workspace, const __grid_constant__ Sort sort,
           const __grid_constant__ Placement placement,
           const __grid_constant__ PlacementTensors placing,
           const __grid_constant__ InputTensors hidden_states,
           const __grid_constant__ Input input) {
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
    placer.place(sorter, token, placer.is_real(token), expert, weight);
  }
  placer.finish();
  sorter.finish_counting();
}
