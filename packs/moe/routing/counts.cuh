// A block's tokens for each expert, which it adds to the caller's `counts_out` at its end.
#pragma once

#include "routing/placement.cuh"
#include "routing/sort.cuh"

// The whole block makes this, and must synchronize before it counts.
class ExpertCounts {
 public:
  __device__ ExpertCounts(const Placement& placement, const PlacementTensors& tensors)
      : placement_(placement), tensors_(tensors) {
    __shared__ int counts[MAX_EXPERTS];
    counts_ = counts;
    if (!wanted()) return;
    for (int e = threadIdx.x; e < placement.experts; e += SORT_THREADS) counts[e] = 0;
  }

  __device__ int* own() const { return wanted() ? counts_ : nullptr; }

  __device__ void finish() const {
    if (!wanted()) return;
    __syncthreads();
    for (int e = threadIdx.x; e < placement_.experts; e += SORT_THREADS) {
      if (counts_[e]) atomicAdd(tensors_.counts_out + e, counts_[e]);
    }
  }

 private:
  __device__ bool wanted() const {
    return !__builtin_expect(placement_.plain, true) && tensors_.counts_out;
  }

  const Placement& placement_;
  const PlacementTensors& tensors_;
  int* counts_;
};
