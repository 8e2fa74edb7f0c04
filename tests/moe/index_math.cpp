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
      REQUIRE((t.readers == 0) == (band.rows <= TOKENS));
      before = t;
      if (tile + 1 == ceil_div(rows, TOKENS) && turn + 1 == channel_tiles)
        REQUIRE(work % 2 == 1 || !partner);
    }
  }
  for (int count : covered) REQUIRE(count == 1);
}

int main() {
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
    const WeightRow w = weight_row(row, true);
    REQUIRE(w.channel == weight_row(row ^ 8, true).channel);
    weights.insert(w.channel * 2 + w.half);
  }
  REQUIRE(places.size() == 256 * 8 && weights.size() == 256 && *weights.rbegin() == 255);
}
