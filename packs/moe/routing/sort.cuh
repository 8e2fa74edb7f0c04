// A stable counting sort of slots by local expert.
//
// Each of the first blocks owns a chunk of tokens. It counts its slots, and then places them: at
// once if it is the only block, or else in the scatter kernel, when every chunk's counts are known.
// Nothing is carried over from an earlier call, so the workspace needs no clearing.
#pragma once

#include "common/index_math.h"
#include "common/ptx.cuh"

constexpr int SORT_THREADS = 512, SORT_WARPS = SORT_THREADS / 32;

struct TileTable {
  int64_t offset;
  int tile_tokens;
  int capacity;

  __device__ void write_end(void* workspace, unsigned entries) const {
    at_offset<TableEnd>(workspace, offset)[capacity] = {entries};
  }
};

// The int64_t members are byte offsets into the workspace. `top_k` counts shared experts too.
struct Sort {
  int tokens, top_k, chunk_tokens, chunks, local_experts;
  int64_t slot_weights;  // float [tokens, top_k]
  int64_t slot_rows;     // int [tokens, top_k]: first the local expert, then the row; or -1
  int64_t row_slots;     // int [rows]
  int64_t row_weights;   // float [rows]
  int64_t counts;        // int [chunks, local_experts]
  TileTable gemm1, gemm2;
};

class Sorter {
 public:
  __device__ Sorter(const Sort& sort, void* workspace) : sort_(sort), workspace_(workspace) {
    __shared__ int counts[MAX_EXPERTS];
    counts_ = counts;
    for (int e = threadIdx.x; e < sort.local_experts; e += SORT_THREADS) counts[e] = 0;
    __syncthreads();
  }

  __device__ int first_token() const { return blockIdx.x * sort_.chunk_tokens; }
  __device__ int end_token() const { return min(first_token() + sort_.chunk_tokens, sort_.tokens); }

  // `local` is the index of a local expert, or negative to skip the slot.
  __device__ void record(int slot, int local, float weight) {
    array<int>(sort_.slot_rows)[slot] = local;
    array<float>(sort_.slot_weights)[slot] = weight;
    if (local >= 0) atomicAdd(&counts_[local], 1);
  }

  __device__ void finish_counting() {
    if (!sort_.gemm1.capacity) return;  // the direct kernels take the slots as they are
    __syncthreads();
    if (sort_.chunks == 1) return place([&](int e) { return int2{0, counts_[e]}; });
    int* mine = array<int>(sort_.counts) + blockIdx.x * sort_.local_experts;
    for (int e = threadIdx.x; e < sort_.local_experts; e += SORT_THREADS) mine[e] = counts_[e];
  }

  __device__ void scatter() {
    __shared__ int earlier[MAX_EXPERTS];
    const int experts = sort_.local_experts;
    for (int e = threadIdx.x; e < experts; e += SORT_THREADS) earlier[e] = 0;
    __syncthreads();
    // With few experts, several threads share each column of the counts.
    const int teams = max(1, SORT_THREADS / experts);
    for (int i = threadIdx.x; i < teams * experts; i += SORT_THREADS) {
      const int* column = array<int>(sort_.counts) + i % experts;
      int before = 0, all = 0;
      for (int first = i / experts; first < sort_.chunks; first += BATCH * teams) {
        int counts[BATCH];
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
          const int chunk = first + b * teams;
          counts[b] = chunk < sort_.chunks ? __ldcg(column + chunk * experts) : 0;
        }
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
          all += counts[b];
          before += first + b * teams < blockIdx.x ? counts[b] : 0;
        }
      }
      atomicAdd(&earlier[i % experts], before);
      atomicAdd(&counts_[i % experts], all);
    }
    __syncthreads();
    place([&](int e) { return int2{earlier[e], counts_[e]}; });
  }

 private:
  static constexpr int BATCH = 32;  // loads in flight per thread

  template <class T> __device__ T* array(int64_t offset) const {
    return at_offset<T>(workspace_, offset);
  }

  // `count(e)` gives expert e's slots in earlier chunks, and in all chunks.
  template <class Count> __device__ void place(Count count) {
    int3 total{};  // rows, and tiles of each GEMM
    for (int base = 0; base < sort_.local_experts; base += SORT_THREADS) {
      const int e = base + threadIdx.x;
      const auto [before, rows] = e < sort_.local_experts ? count(e) : int2{};
      const int3 own{rows, ceil_div(rows, sort_.gemm1.tile_tokens),
                     ceil_div(rows, sort_.gemm2.tile_tokens)};
      const int3 first = scan(own, total);
      if (rows == 0) continue;
      counts_[e] = first.x + before;  // from here on, the expert's next free row
      write_bands(sort_.gemm1, e, first.x, rows, first.y, own.y);
      write_bands(sort_.gemm2, e, first.x, rows, first.z, own.z);
    }
    end_table(sort_.gemm1, total.y);
    end_table(sort_.gemm2, total.z);
    __syncthreads();
    assign_rows();
  }

  // Returns `total` plus the sum over the threads before this one, and adds them all to `total`.
  __device__ static int3 scan(int3 own, int3& total) {
    __shared__ int3 warp_sums[SORT_WARPS];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    int3 sum = own;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int3 left{__shfl_up_sync(ALL_LANES, sum.x, step),
                      __shfl_up_sync(ALL_LANES, sum.y, step),
                      __shfl_up_sync(ALL_LANES, sum.z, step)};
      if (lane >= step) sum = {sum.x + left.x, sum.y + left.y, sum.z + left.z};
    }
    __syncthreads();
    if (lane == 31) warp_sums[warp] = sum;
    __syncthreads();
    const auto with_warps = [&](int3 start, int warps) {
      const int3 part = lane < warps ? warp_sums[lane] : int3{};
      return int3{start.x + __reduce_add_sync(ALL_LANES, part.x),
                  start.y + __reduce_add_sync(ALL_LANES, part.y),
                  start.z + __reduce_add_sync(ALL_LANES, part.z)};
    };
    const int3 start = with_warps(total, warp);
    total = with_warps(total, SORT_WARPS);
    return {start.x + sum.x - own.x, start.y + sum.y - own.y, start.z + sum.z - own.z};
  }

  // Every block knows every expert's count, so they share the writing of the tables.
  __device__ void write_bands(const TileTable& table, int expert, int first_row, int rows,
                              int first_tile, int tiles) const {
    for (int tile = blockIdx.x; tile < tiles; tile += sort_.chunks) {
      array<Band>(table.offset)[first_tile + tile] =
          band_of(expert, first_row, rows, first_tile, table.tile_tokens, tile);
    }
  }

  __device__ void end_table(const TileTable& table, int tiles) const {
    const int thread = blockIdx.x * SORT_THREADS + threadIdx.x;
    for (int i = tiles + thread; i < table.capacity; i += sort_.chunks * SORT_THREADS) {
      array<Band>(table.offset)[i] = {};
    }
    if (thread == 0) table.write_end(workspace_, tiles);
  }

  // The warps take rows in turn, which is what makes the order the same on every run.
  __device__ void assign_rows() {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, end = end_token() * sort_.top_k;
    int* slot_rows = array<int>(sort_.slot_rows);
    for (int base = first_token() * sort_.top_k; base < end; base += SORT_THREADS) {
      const int slot = base + threadIdx.x;
      const int expert = slot < end ? __ldcg(slot_rows + slot) : -1;
      const float weight = slot < end ? __ldcg(array<float>(sort_.slot_weights) + slot) : 0.0f;
      const unsigned peers = __match_any_sync(ALL_LANES, expert);
      const int rank = __popc(peers & ((1u << lane) - 1));
      int row = 0;
      for (int turn = 0; turn < min(SORT_WARPS, ceil_div(end - base, 32)); ++turn) {
        if (turn == warp && expert >= 0 && rank == 0) {
          row = counts_[expert];
          counts_[expert] = row + __popc(peers);
        }
        __syncthreads();
      }
      row = __shfl_sync(ALL_LANES, row, __ffs(peers) - 1) + rank;
      if (expert >= 0) {
        slot_rows[slot] = row;
        array<int>(sort_.row_slots)[row] = slot;
        array<float>(sort_.row_weights)[row] = weight;
      }
    }
  }

  const Sort& sort_;
  void* workspace_;
  int* counts_;
};
