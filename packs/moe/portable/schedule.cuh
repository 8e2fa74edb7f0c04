// Deals the tiles out to persistent blocks, in turn.
#pragma once

#include "gemm/table.cuh"

namespace portable {

// Finding a tile takes a read from memory and several divisions, which would hold the tensor cores
// up between tiles. So a warp finds 32 tiles at a time, one in each lane.
template <class C> class Schedule {
 public:
  __device__ Schedule(const Problem& problem, void* workspace) : table_(problem, workspace) {}

  // The whole warp calls this.
  __device__ bool next(Tile& tile) {
    if (taken_ % 32 == 0) {
      own_ = packed(table_.find(blockIdx.x + (taken_ + threadIdx.x % 32) * gridDim.x));
    }
    tile = unpacked((threadIdx.x - taken_++) % 32 ? int3{} : own_);
    return tile.rows != NO_MORE;
  }

 private:
  Table<C> table_;
  unsigned taken_ = 0;
  int3 own_{};
};

}  // namespace portable
