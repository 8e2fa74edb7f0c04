// Lets GEMM2 work on the SMs that GEMM1 has left, while GEMM1's last tiles run on the others.
//
// Those tiles are late, and the rows before theirs are early. Each consumer warp of GEMM1 reports
// once, when it has no early work left, and GEMM2 may read the early rows when all have. That wait
// always ends, since GEMM2 starts only after each block of GEMM1 has.
#pragma once

#include "formats/format.cuh"
#include "gemm/table.cuh"

namespace hopper {

template <class C> constexpr bool REPORTS = C::GEMM1 && !W4A8<C>;

// A table's `progress` has the early rows in its high word. Its low word sums to this.
constexpr uint32_t ALL_REPORTED = 1 << 30;

template <class C> __device__ void add_progress(const Table<C>& table, uint64_t amount) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(&table.end()->progress), "l"(amount)
               : "memory");
}

// One thread of GEMM1 calls this.
template <class C> __device__ void announce_early_rows(const Table<C>& table) {
  const uint64_t rows = table.first_open_row(first_late_work(table.all_work(), gridDim.x));
  add_progress(table, rows << 32 | (ALL_REPORTED - gridDim.x * C::WARPGROUPS * 4));
}

// The whole warp calls this.
template <class C> __device__ void report_early_rows(const Table<C>& table, bool has_stored) {
  __syncwarp();
  if (has_stored) asm volatile("fence.acq_rel.gpu;" ::: "memory");
  if (threadIdx.x % 32 == 0) add_progress(table, 1);
  __syncwarp();
}

// Holds a producer warp of GEMM2 back, if it `reads` GEMM1's results.
class FinishedRows {
 public:
  __device__ FinishedRows(const Problem& problem, void* workspace, bool reads)
      : rows_(reads ? 0 : ALL) {
    const Overlap& overlap = problem.overlap;
    if (!reads || !overlap.rows) return;
    const TableEnd* end = at_offset<TableEnd>(workspace, overlap.table) + overlap.capacity;
    uint64_t progress;
    do {
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(progress) : "l"(&end->progress)
                   : "memory");
    } while (uint32_t(progress) != ALL_REPORTED);
    asm volatile("fence.proxy.async.global;" ::: "memory");
    rows_ = min(__shfl_sync(ALL_LANES, int(progress >> 32), 0), overlap.rows);
  }

  __device__ void wait_for(const Tile& tile) {
    if (tile.first_row + tile.rows <= rows_) return;
    wait_for_previous_kernel();
    // A line of L1 with early rows' scales may also hold what late rows had before.
    if (rows_) asm volatile("fence.acq_rel.gpu;" ::: "memory");
    rows_ = ALL;
  }

 private:
  static constexpr int ALL = INT32_MAX;

  int rows_;
};

}  // namespace hopper
