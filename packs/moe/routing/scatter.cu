// The second half of the sort, for calls with more than one chunk of tokens.
#include "routing/sort.cuh"

extern "C" __global__ void __launch_bounds__(SORT_THREADS, 2)
    scatter(void* workspace, const __grid_constant__ Sort sort) {
  let_next_kernel_start();
  Sorter sorter(sort, workspace);
  wait_for_previous_kernel();
  sorter.scatter();
}
