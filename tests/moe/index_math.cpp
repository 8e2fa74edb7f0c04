// Walks the work of a GEMM as its blocks do. Exits 1 with the first rule that is broken.
#include "common/index_math.h"

#include <cstdio>
#include <cstdlib>
#include <set>
#include <vector>

#define REQUIRE(rule) ((rule) ? 0 : (std::puts(#rule), std::exit(1), 0))

template <int TOKENS, int CLUSTER, int STEP>
void every_row_is_covered_once(int rows, int channel_tiles) {
  const int first_row = 100, first_tile = 7;
  std::vector<int> covered(rows * channel_tiles);
  Tile before{};
  for (int tile = 0; tile < ceil_div(rows, TOKENS); ++tile) {
    const Band band = band_of(3, first_row, rows, first_tile, TOKENS, tile);
    for (int turn = 0; turn < channel_tiles; ++turn) {
      const int work = (first_tile + tile) * channel_tiles + turn;
      const Tile t = tile_of<TOKENS, CLUSTER, STEP>(band, work, channel_tiles);
      REQUIRE(t.expert == 3 && t.channel_tile >= 0 && t.channel_tile < channel_tiles);
      REQUIRE(t.rows >= 1 && t.rows <= TOKENS);
      REQUIRE(t.first_row >= first_row && t.first_row + t.rows <= first_row + rows);
      for (int r = 0; r < t.rows; ++r)
        ++covered[t.channel_tile * rows + t.first_row - first_row + r];
      // If only one block of a cluster shared its weights, the other would wait for ever.
      const bool partner = t.readers & PARTNER;
      REQUIRE(work % 2 == 0 || partner == bool(before.readers & PARTNER));
      REQUIRE(work % 2 == 0 || !partner || t.channel_tile == before.channel_tile);
      REQUIRE(CLUSTER == 2 || !partner);
      // Within a band, a cluster that shares no weights has the same rows twice: the last.
      if (CLUSTER == 2 && work % 2 && !partner && work > band.first_tile * channel_tiles &&
          ceil_div(band.rows, TOKENS) % 2) {
        REQUIRE(t.first_row == before.first_row);
        REQUIRE(t.first_row + t.rows == band.first_row + band.rows);
      }
      REQUIRE((t.readers == 0) == (band.rows <= TOKENS));
      before = t;
      if (tile + 1 == ceil_div(rows, TOKENS) && turn + 1 == channel_tiles)
        REQUIRE(work % 2 == 1 || !partner);
    }
  }
  for (int count : covered) REQUIRE(count == 1);
}

// FlashInfer's shuffle: in each block, old row r moves to 8 (r mod ways) + r / ways.
int moved(int row, int ways) {
  const int within = row % (8 * ways);
  return row - within + 8 * (within % ways) + within / ways;
}

// `place(half, channel)` is where a layout stores that row.
template <class Place> void rows_are_found(RowOrder order, bool gated, Place place) {
  std::set<int> stored;
  for (int row = 0; row < 192; ++row) {
    const int channel = order.channel_of(row, gated), half = weight_row(row, gated).half;
    REQUIRE(order.stored(row, gated) == place(half, channel));
    REQUIRE(channel / 16 == weight_row(row, gated).channel / 16);  // the epilogue's reach
    REQUIRE(!gated || channel == order.channel_of(row ^ 8, gated));
    // A direct kernel adds a lane's offset to its strip's, and to that of each half of the strip.
    for (int part : {STRIP, 8}) {
      REQUIRE(order.stored(row, gated) ==
              order.stored(row - row % part, gated) + order.stored(row % part, gated));
    }
    stored.insert(order.stored(row, gated));
  }
  REQUIRE(stored.size() == 192 && *stored.rbegin() == 191);
}

void row_orders() {
  rows_are_found({96, 8, 1, 0}, true, [](int h, int c) { return 96 * h + c; });
  rows_are_found({1, 16, 2, 0}, true, [](int h, int c) { return 2 * c + h; });
  rows_are_found({96, 8, 1, 1}, true, [](int h, int c) { return moved(96 * h + c, 2); });
  rows_are_found({8, 16, 1, 1}, true, [](int h, int c) { return moved(2 * c + h, 4); });
  for (int shuffle : {0, 1, 2}) {
    rows_are_found({0, 8, 1, shuffle}, false, [&](int, int c) { return moved(c, 1 << shuffle); });
    for (int c = 0; c < 96; ++c) REQUIRE(unshuffled(shuffled(c, shuffle), shuffle) == c);
  }
}

int main() {
  row_orders();
  for (unsigned blocks : {1, 2, 132}) {
    for (unsigned all = 0; all < 6 * blocks; ++all) {
      const unsigned first = first_late_work(all, blocks);
      REQUIRE((first < all || !all) && all - first <= blocks);
      REQUIRE(all > 4 * blocks || first % blocks == 0);
    }
  }
  for (int rows = 1; rows < 20000; rows += 1 + rows / 200) {
    for (int channel_tiles : {1, 2, 3}) {
      every_row_is_covered_once<16, 1, 16>(rows, channel_tiles);
      every_row_is_covered_once<96, 1, 16>(rows, channel_tiles);
      every_row_is_covered_once<160, 2, 16>(rows, channel_tiles);
      every_row_is_covered_once<128, 2, 64>(rows, channel_tiles);
    }
  }
  std::set<int> places, weights;
  for (int row = 0; row < 256; ++row) {
    for (int chunk = 0; chunk < 8; ++chunk) {
      const int plain = row * ROW_BYTES + chunk * 16;
      REQUIRE(swizzled(row, chunk) == (plain ^ (plain >> 3 & 0x70)));  // bits 7-9 onto bits 4-6
      places.insert(swizzled(row, chunk));
    }
    for (int chunk = 0; chunk < 4; ++chunk) {
      const int plain = row * 64 + chunk * 16;
      REQUIRE(swizzled<64>(row, chunk) == (plain ^ (plain >> 3 & 0x30)));  // bits 7-8 onto 4-5
    }
    const WeightRow w = weight_row(row, true);
    REQUIRE(w.channel == weight_row(row ^ 8, true).channel);
    weights.insert(w.channel * 2 + w.half);
  }
  REQUIRE(places.size() == 256 * 8 && weights.size() == 256 && *weights.rbegin() == 255);
}
