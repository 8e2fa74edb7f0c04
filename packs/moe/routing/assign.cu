// Starts the sort from experts and weights that the caller has chosen.
#include "common/numbers.cuh"
#include "routing/input.cuh"

extern "C" __global__ void __launch_bounds__(SORT_THREADS)
    assign(const void* topk_ids, int id_bytes, const void* topk_weights, FloatType weights_type,
           void* workspace, const __grid_constant__ Sort sort,
           const __grid_constant__ InputTensors hidden_states,
           const __grid_constant__ Input input) {
  let_next_kernel_start();
  if (blockIdx.x >= sort.chunks) {
    wait_for_previous_kernel();
    return InputConverter(input, hidden_states, sort).run(sort, workspace);
  }
  Sorter sorter(sort, workspace);
  wait_for_previous_kernel();
  const int end = sorter.end_token() * sort.top_k;
  for (int slot = sorter.first_token() * sort.top_k + threadIdx.x; slot < end;
       slot += SORT_THREADS) {
    sorter.record(slot, load_id(topk_ids, id_bytes, slot),
                  load_float(topk_weights, weights_type, slot));
  }
  sorter.finish_counting();
}
