// The index maps that kernels must agree on. Plain C++, so that they are tested on the CPU.
//
//   slot   One of a token's top_k choices of an expert, numbered token * top_k + choice.
//   row    A slot's place in the order sorted by expert, and its line of each GEMM's result.
//          A weight row holds the weights of one channel, or of its gate or its up.
//   tile   What a block of a grouped GEMM computes at once: some of one expert's rows, times a run
//          of its weight rows.
//   strip  What a warp of a direct kernel multiplies at once: 16 weight rows, times one token.
//   stage  The shared memory for one step along K of a tile or a strip. Several are in flight.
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

constexpr int STRIP = 16;
constexpr int MAX_EXPERTS = 1024;

// Operands lie in shared memory in rows of 128 bytes, swizzled as TMA and wgmma expect.
constexpr int ROW_BYTES = 128;

template <int PITCH = ROW_BYTES> INDEX_MATH int swizzled(int row, int chunk) {
  return row * PITCH + (chunk ^ (row & 7) / (ROW_BYTES / PITCH)) * 16;
}

// Routed rows are sorted by expert. An expert's rows are cut into bands, and a band into token
// tiles. A GEMM's table has one entry for each token tile, which names that tile's band.
struct alignas(16) Band {
  int expert;
  int first_row;
  int rows;  // 0 marks the end of the table
  int first_tile;
};

// It follows a table's entries.
struct alignas(16) TableEnd {
  unsigned entries;  // that are in use
  unsigned claimed;  // this and the next are for the GEMM, which needs them to start at zero
  uint64_t progress;
};

// A GEMM's late work may still run when its first block ends. For the first few turns the blocks
// keep in step, and then that is only the last turn's.
INDEX_MATH unsigned first_late_work(unsigned all_work, unsigned blocks) {
  unsigned whole_turns = 0;
  for (unsigned turns = 1; turns < 4; ++turns) whole_turns += turns * blocks < all_work;
  return all_work > 4 * blocks ? all_work - blocks : whole_turns * blocks;
}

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

struct Tile {
  int expert;
  int first_row;
  int rows;
  int channel_tile;
  int readers;
};

// `band` is entry `work / channel_tiles` of the table. Its rows are shared out evenly, in steps of
// STEP, so that 260 rows make two tiles of about 130 and not one of 256 and one of 4. A cluster of
// two takes an even piece of work and the next, whether or not they have the same weights. It is as
// slow as its longer tile, so every other run of tiles goes backwards, and the last ones pair up.
template <int TOKENS, int CLUSTER, int STEP>
INDEX_MATH Tile tile_of(Band band, int work, int channel_tiles) {
  static_assert(TOKENS % STEP == 0 && CLUSTER <= 2);
  const unsigned tiles = ceil_div(band.rows, TOKENS), steps = ceil_div(band.rows, STEP);
  const unsigned within = work - band.first_tile * channel_tiles, place = within % tiles;
  const unsigned own = CLUSTER == 2 && (work - place) % 2 ? tiles - 1 - place : place;
  const int begin = (steps * own + tiles - 1) / tiles * STEP;
  const int end = smaller((steps * (own + 1) + tiles - 1) / tiles * STEP, band.rows);
  const bool partner = CLUSTER == 2 && place != (work % 2 ? 0 : tiles - 1);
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

// Blackwell's kernels want channels dealt out like cards: each 8 << shuffle of them, to hands of 8.
INDEX_MATH int shuffled(int channel, int shuffle) {
  const int within = channel & ((8 << shuffle) - 1);
  return channel - within + (within & ((1 << shuffle) - 1)) * 8 + (within >> shuffle);
}

INDEX_MATH int unshuffled(int place, int shuffle) {
  const int within = place & ((8 << shuffle) - 1);
  return place - within + ((within & 7) << shuffle) + (within >> 3);
}

// How the weight rows of tiles and strips lie in memory, as do their biases and scales. Channel c,
// at p = shuffled(c), has its half h in stored row h * half + p / 8 * group + p % 8 * channel.
//
// With no gate, loading undoes the shuffle. With one, TMA has no axes left for that, so the rows
// stay shuffled and the results are put in order. `shuffle` is then at most 1, and the channels are
// a multiple of 8 << shuffle.
struct RowOrder {
  int half, group, channel;
  int shuffle;

  INDEX_MATH int stored(int row, bool gated) const {
    const int by_halves = (row >> 3 & 1) * half + (row >> 4) * group + (row & 7) * channel;
    const int dealt = shuffled(row, shuffle);
    return gated ? by_halves : dealt;
  }

  INDEX_MATH int channel_of(int row, bool gated) const {
    return gated ? unshuffled(weight_row(row, true).channel, shuffle) : row;
  }
};

// Where a scale lies when they are stored in tiles of 128 rows by 4 columns, as for Blackwell's
// MMA.
INDEX_MATH int64_t swizzled_scale(int64_t row, int column, int padded_columns) {
  return row / 128 * 128 * padded_columns + column / 4 * 512 + row % 32 * 16 + row / 32 % 4 * 4 +
         column % 4;
}
