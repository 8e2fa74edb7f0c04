// Stands in for the device's memory and threads, for units.cpp. Copies land at once.
#pragma once

#include <cassert>
#include <cstring>
#include <vector>

#include "common/index_math.h"

constexpr int WARPGROUP = 128;
using Fragment = uint32_t[4];
enum class Scaling { none };

inline struct { unsigned x; } threadIdx;
inline std::vector<char> global_memory, shared_memory;

struct FormatDefaults {};
struct Tensors {};
struct WeightStrides {
  int64_t expert, row;
};
struct Problem {
  int rows, depth;
  WeightStrides weight_strides;
  int weight_rows() const { return rows; }
};
struct StripStep {
  unsigned start;
  int depth, strip;
};
struct TileStep {  // TMA has no stand-in
  struct {
    void arrive_expecting(int) const;
  } full;
  Tile tile;
  int k_step;
  void load(int, const int (&)[5]) const;
};

inline unsigned chunks(int64_t bytes) { return bytes >> 4; }

template <class C> int block_thread() {
  return threadIdx.x % (C::WEIGHT_ROWS == STRIP ? 32 : WARPGROUP);
}

inline void copy_chunk(uint32_t to, const char* from, bool inside) {
  const size_t offset = from - global_memory.data();
  assert(to % 16 == 0 && to + 16 <= shared_memory.size());
  assert(!inside || (offset % 16 == 0 && offset + 16 <= global_memory.size()));
  inside ? std::memcpy(&shared_memory[to], from, 16) : std::memset(&shared_memory[to], 0, 16);
}

template <int COUNT> void read_words(uint32_t* words, uint32_t address) {
  static_assert(COUNT == 1 || COUNT == 2 || COUNT == 4);
  assert(address % (4 * COUNT) == 0 && address + 4 * COUNT <= shared_memory.size());
  std::memcpy(words, &shared_memory[address], 4 * COUNT);
}
