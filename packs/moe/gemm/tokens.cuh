// Where a tile's tokens lie.
#pragma once

#include "common/gather.cuh"
#include "gemm/problem.cuh"

// A kernel that GATHERS reads the tokens that were routed to a tile's rows. Others read the rows.
template <class C>
__device__ unsigned token_of(const Problem& problem, void* workspace, const Tile& tile, int row) {
  const int* slots = at_offset<int>(workspace, problem.row_slots) + tile.first_row;
  return C::GATHERS ? unsigned(__ldcg(slots + row)) / problem.top_k : tile.first_row + row;
}

template <class C, int THREADS>
__device__ Gather<C::TILE_TOKENS, C::TILE_K, 8 * C::TOKEN_BYTES, THREADS> gather_tokens(
    const void* tokens, const Problem& problem, void* workspace, const Tile& tile, int thread) {
  return {static_cast<const char*>(tokens) + problem.token_offset, thread, tile.rows, [&](int row) {
            return uint64_t{token_of<C>(problem, workspace, tile, row)} * problem.token_stride;
          }};
}
