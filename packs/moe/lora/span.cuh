// The kernels of LoRA take their rows from GEMM1's table, a token tile to a block.
#pragma once

#include "common/index_math.h"
#include "common/ptx.cuh"

constexpr int LORA_THREADS = 256;  // no tile has more tokens

// GEMM1 leaves each sum times this, which is the nearest that its activations come to none. With a
// gate, eight of the gate's channels and the same eight of the up take turns.
constexpr float SUMS_GAIN = 0.5f;

// The int64_t members are byte offsets into the workspace.
struct SortedRows {
  int64_t table, row_slots, row_weights;
  int tile_tokens, top_k;
};

struct Span {
  int expert, first_row, rows;
};

// The table was complete before GEMM1 let the next kernel start, so this needs no wait.
__device__ inline Span span_of(const SortedRows& sorted, void* workspace, int tile) {
  const int4 words = __ldcg(at_offset<int4>(workspace, sorted.table) + tile);
  const Band band{words.x, words.y, words.z, words.w};
  if (!band.rows) return {};
  const int before = (tile - band.first_tile) * sorted.tile_tokens;
  return {band.expert, band.first_row + before, min(band.rows - before, sorted.tile_tokens)};
}

__device__ inline int slot_of(const SortedRows& sorted, void* workspace, int row) {
  return __ldcg(at_offset<int>(workspace, sorted.row_slots) + row);
}
