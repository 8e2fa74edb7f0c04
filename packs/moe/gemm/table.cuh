// Reads a GEMM's table of tiles, which index_math.h lays out.
#pragma once

#include "gemm/config.cuh"

constexpr int NO_MORE = -1;  // the rows of the tiles past the last

template <class C> class Table {
 public:
  __device__ Table(const Problem& problem, void* workspace)
      : problem_(problem), workspace_(workspace) {}

  __device__ TableEnd* end() const {
    return at_offset<TableEnd>(workspace_, problem_.table) + problem_.table_capacity;
  }

  __device__ unsigned all_work() const { return __ldcg(&end()->entries) * channel_tiles(); }

  __device__ Tile find(unsigned work) const {
    const int columns = channel_tiles();
    const Band band = entry(work / columns);
    if (band.rows) return tile_of<C::TILE_TOKENS, C::CLUSTER, C::TOKEN_STEP>(band, work, columns);
    // A cluster's blocks share their barriers, so one with no work keeps step on an empty tile.
    const bool keeps_step = C::CLUSTER == 2 && work % 2 && entry((work - 1) / columns).rows;
    return {0, 0, keeps_step ? 0 : NO_MORE};
  }

  // Every earlier row belongs to earlier work alone.
  __device__ int first_open_row(unsigned work) const {
    return entry(work / channel_tiles()).first_row;
  }

 private:
  __device__ int channel_tiles() const { return ceil_div(problem_.weight_rows(), C::WEIGHT_ROWS); }

  __device__ Band entry(int index) const {
    if (index >= problem_.table_capacity) return {};
    const int4 words = __ldcg(at_offset<int4>(workspace_, problem_.table + index * int64_t{16}));
    return {words.x, words.y, words.z, words.w};
  }

  const Problem& problem_;
  void* workspace_;
};

__device__ inline int3 packed(const Tile& tile) {
  return {tile.first_row, tile.channel_tile, tile.rows << 18 | tile.readers << 16 | tile.expert};
}

// Takes a tile from the lanes that hold it, when the others hold zeros. Unlike a shuffle, this
// shows the compiler that the warp has one tile, and stays together.
__device__ inline Tile unpacked(int3 words) {
  const auto shared = [](int word) { return int(__reduce_or_sync(ALL_LANES, word)); };
  const int rest = shared(words.z);
  return {rest & 0xffff, shared(words.x), rest >> 18, shared(words.y), rest >> 16 & 3};
}
