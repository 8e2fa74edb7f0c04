// Deals the tiles out to persistent blocks. Every role in a block walks the same sequence.
#pragma once

#include "gemm/config.cuh"

// Finding a tile takes a read from memory and several divisions, which would hold the tensor cores
// up between tiles. So a warp finds 32 tiles at a time, one in each lane.
template <class C> class Schedule {
 public:
  __device__ Schedule(const Problem& problem, void* workspace)
      : problem_(problem), workspace_(workspace) {}

  // The whole warp calls this.
  __device__ bool next(Tile& tile) {
    if (taken_ % 32 == 0) {
      const Tile own = find(blockIdx.x + (taken_ + threadIdx.x % 32) * gridDim.x);
      own_ = {own.first_row, own.channel_tile, own.rows << 18 | own.readers << 16 | own.expert};
    }
    // Unlike a shuffle, this shows the compiler that the warp has one tile, and stays together.
    const auto get = [&](int value) {
      return int(__reduce_or_sync(ALL_LANES, (threadIdx.x - taken_) % 32 ? 0 : value));
    };
    const int rest = get(own_.z);
    tile = {rest & 0xffff, get(own_.x), rest >> 18, get(own_.y), rest >> 16 & 3};
    ++taken_;
    return tile.rows != END;
  }

 private:
  static constexpr int END = -1;

  __device__ Tile find(unsigned work) const {
    const int channel_tiles = ceil_div(problem_.weight_rows(), C::WEIGHT_ROWS);
    const Band band = entry(work / channel_tiles);
    if (band.rows) {
      return tile_of<C::TILE_TOKENS, C::CLUSTER, C::TOKEN_STEP>(band, work, channel_tiles);
    }
    // A cluster's blocks share their barriers, so one with no work keeps step on an empty tile.
    const bool keeps_step = C::CLUSTER == 2 && work % 2 && entry((work - 1) / channel_tiles).rows;
    return {0, 0, keeps_step ? 0 : END};
  }

  __device__ Band entry(int index) const {
    if (index >= problem_.table_capacity) return {};
    const int4 words = __ldcg(at_offset<int4>(workspace_, problem_.table + index * int64_t{16}));
    return {words.x, words.y, words.z, words.w};
  }

  const Problem& problem_;
  void* workspace_;
  unsigned taken_ = 0;
  int3 own_{};  // packed, since the consumers have no registers to spare
};

// Calls `body<N>()` with the narrowest N that covers this many tokens.
template <class C, int N = C::TOKEN_STEP, class Body>
__device__ void with_width(int tokens, Body body) {
  if constexpr (N >= C::TILE_N) {
    body.template operator()<C::TILE_N>();
  } else if (tokens <= N) {
    body.template operator()<N>();
  } else {
    with_width<C, N + C::TOKEN_STEP>(tokens, body);
  }
}
