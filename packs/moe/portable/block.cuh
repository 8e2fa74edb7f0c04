// How a block divides a tile among its warpgroups, and its shared memory into stages.
#pragma once

#include "common/fp8.cuh"
#include "formats/format.cuh"

namespace portable {

// The warpgroups split a tile's weight rows, so that each weight is decoded once. With this
// configuration they split its tokens instead. That makes a warp's part nearly square, so that it
// reads the least from shared memory.
template <class Grouped> struct ByTokens : Grouped {};

template <class C> constexpr int TOKEN_SHARES = 1;
template <class C> constexpr int TOKEN_SHARES<ByTokens<C>> = C::WARPGROUPS;

template <class C> constexpr int THREADS = C::WARPGROUPS * WARPGROUP;

template <class C> __device__ int warpgroup() {
  return C::WARPGROUPS > 1 ? threadIdx.x / WARPGROUP : 0;
}

// The configuration as one warpgroup's accumulators and epilogue see it.
template <class C> struct Share : C {
  static constexpr int SHARES = TOKEN_SHARES<C>;
  static constexpr int GROUP_M = C::GROUP_M * SHARES, M_BLOCKS = GROUP_M / 64;
  static constexpr int TILE_N = C::TILE_N / SHARES, TOKEN_STEP = C::TOKEN_STEP / SHARES;
  static_assert(TOKEN_STEP % 8 == 0 && (SHARES == 1 || !C::FP8_TOKENS));

  // The first of the warpgroup's blocks of 64 weight rows.
  __device__ static int first_block() { return SHARES > 1 ? 0 : warpgroup<C>() * M_BLOCKS; }

  __device__ static int first_token(int width) { return SHARES > 1 ? warpgroup<C>() * width : 0; }

  // The tokens that each warpgroup multiplies.
  __device__ static int width(const Tile& tile) {
    return ceil_div(tile.rows, C::TOKEN_STEP) * TOKEN_STEP;
  }

  // An epilogue takes each warpgroup to lie GROUP_M rows past the last, which this undoes.
  __device__ static Tile of(const Tile& tile) {
    if constexpr (SHARES == 1) return tile;
    const int first = first_token(width(tile));
    return {tile.expert, tile.first_row + first, min(width(tile), tile.rows - first),
            tile.channel_tile - warpgroup<C>()};
  }
};

// FP8's scales follow a stage's tokens. For each 128 of K come the weight rows', then the tokens'.
template <class C> constexpr bool SCALED = C::Format::SCALING == Scaling::steps;
template <class C> constexpr int SCALE_COLUMNS = SCALED<C> ? C::TILE_K / FP8_GROUP : 0;
template <class C> constexpr int COLUMN_SCALES = C::WEIGHT_ROWS + C::FP8_TOKENS * C::TILE_TOKENS;

template <class C>
constexpr int STAGE_BYTES = round_up(C::STAGE_BYTES + SCALE_COLUMNS<C> * COLUMN_SCALES<C> * 4, 128);
template <class C> constexpr int SHARED_BYTES = C::STAGES * STAGE_BYTES<C>;

template <class C> __device__ uint32_t scale_at(uint32_t stage, int column, int index) {
  return stage + C::STAGE_BYTES + (column * COLUMN_SCALES<C> + index) * 4;
}

// Each step multiplies the full stage, and refills the one that the step before has spent.
template <class C> class Ring {
 public:
  __device__ explicit Ring(uint32_t base) : base_(base) {}

  // The whole block calls this, and then commits one group of copies.
  __device__ void advance() {
    wait_for_copies<C::STAGES - 2>();
    __syncthreads();
    spent_ = full_;
    full_ = full_ == SHARED_BYTES<C> - STAGE_BYTES<C> ? 0 : full_ + STAGE_BYTES<C>;
  }

  __device__ uint32_t full() const { return base_ + full_; }
  __device__ uint32_t spent() const { return base_ + spent_; }
  __device__ uint32_t full_offset() const { return full_; }

 private:
  uint32_t base_, full_ = 0, spent_ = 0;
};

}  // namespace portable
