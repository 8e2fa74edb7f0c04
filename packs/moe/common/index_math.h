// The index maps that kernels must agree on. Plain C++, so that they are tested on the CPU.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define INDEX_MATH __host__ __device__ constexpr
#else
#define INDEX_MATH constexpr
#endif

INDEX_MATH int ceil_div(int value, int step) { return (value + step - 1) / step; }
INDEX_MATH int round_up(int value, int step) { return ceil_div(value, step) * step; }
INDEX_MATH int smaller(int a, int b) { return a < b ? a : b; }

// Operands lie in shared memory in rows of 128 bytes, swizzled as TMA and wgmma expect.
constexpr int ROW_BYTES = 128;

INDEX_MATH int swizzled(int row, int chunk) { return row * ROW_BYTES + (chunk ^ (row & 7)) * 16; }

// Routed rows are sorted by expert. An expert's rows are cut into bands, and a band into token
// tiles. A GEMM's table has one entry for each token tile, which names that tile's band.
struct alignas(16) Band {
  int expert;
  int first_row;
  int rows;  // 0 marks the end of the table
  int first_tile;
};

// Work goes through a band's token tiles before it moves to the next channels, so the weights are
// read from memory once per band, and a band's tokens stay in L2.
constexpr int BAND_TILES = 24;

INDEX_MATH Band band_of(int expert, int first_row, int rows, int first_tile, int tile_tokens,
                        int tile) {
  const int tiles = ceil_div(rows, tile_tokens);
  const int band_tiles = ceil_div(tiles, ceil_div(tiles, BAND_TILES));
  const int tiles_before = tile / band_tiles * band_tiles;
  const int rows_before = tiles_before * tile_tokens;
  return {expert, first_row + rows_before, smaller(rows - rows_before, band_tiles * tile_tokens),
          first_tile + tiles_before};
}

// Who else reads a tile's weights.
enum Readers {
  PARTNER = 1,  // the other block of a cluster of two, at the same time
  OTHERS = 2,
};

// One block's piece of work.
struct Tile {
  int expert;
  int first_row;
  int rows;
  int channel_tile;
  int readers;
};

// `band` is entry `work / channel_tiles` of the table. Its rows are shared out evenly, in steps of
// STEP, so that 260 rows make two tiles of about 130 and not one of 256 and one of 4. A cluster of
// two takes an even piece of work and the next, whether or not they have the same weights.
template <int TOKENS, int CLUSTER, int STEP>
INDEX_MATH Tile tile_of(Band band, int work, int channel_tiles) {
  static_assert(TOKENS % STEP == 0 && CLUSTER <= 2);
  const unsigned tiles = ceil_div(band.rows, TOKENS), steps = ceil_div(band.rows, STEP);
  const unsigned within = work - band.first_tile * channel_tiles, own = within % tiles;
  const int begin = (steps * own + tiles - 1) / tiles * STEP;
  const int end = smaller((steps * (own + 1) + tiles - 1) / tiles * STEP, band.rows);
  const bool partner = CLUSTER == 2 && own != (work % 2 ? 0 : tiles - 1);
  return {band.expert, band.first_row + begin, end - begin, int(within / tiles),
          partner * PARTNER | (tiles > 1u + partner) * OTHERS};
}

// A gated tile holds 8 gate rows, then the 8 up rows of the same channels, and so on. In both
// orientations that puts a channel's gate and up in one thread's accumulators.
struct WeightRow {
  int channel;
  int half;
};

INDEX_MATH WeightRow weight_row(int row, bool gated) {
  return gated ? WeightRow{row / 16 * 8 + row % 8, row / 8 % 2} : WeightRow{row, 0};
}

// Where a scale lies when they are stored in tiles of 128 rows by 4 columns, as for Blackwell's
// MMA.
INDEX_MATH int64_t swizzled_scale(int64_t row, int column, int padded_columns) {
  return row / 128 * 128 * padded_columns + column / 4 * 512 + row % 32 * 16 + row / 32 % 4 * 4 +
         column % 4;
}
