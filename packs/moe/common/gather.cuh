// Copies scattered rows into a stage with cp.async, which TMA cannot do on Hopper.
#pragma once

#include "common/index_math.h"
#include "common/ptx.cuh"

// A step has K values of BITS bits from each row. They lie in slabs, in which rows are this long.
INDEX_MATH int pitch_of(int k, int bits) { return smaller(k * bits / 8, ROW_BYTES); }

// Whether a copy has L2 fetch all of its 256 bytes, which are then there for the next step.
template <bool AHEAD> struct L2Hint {
  static constexpr char TEXT[] = "";
};
template <> struct L2Hint<true> {
  static constexpr char TEXT[] = ".L2::256B";
};

// Neighbouring threads share a row. Rows that the tile lacks are left as they were: they can only
// reach outputs that are never stored.
template <int ROWS, int K, int BITS, int THREADS> class Gather {
 public:
  // `start(row)` is the offset of one of the first `rows` rows, in bytes.
  template <class Start>
  __device__ Gather(const void* base, int thread, int rows, Start start)
      : base_(reinterpret_cast<const uint4*>(base)),
        chunk_(thread % CHUNKS),
        rows_left_(rows - thread / CHUNKS),
        place_(swizzled<PITCH>(thread / CHUNKS, thread % CHUNKS)) {
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      const int row = pass * PASS_ROWS + thread / CHUNKS;
      starts_[pass] = row < rows ? start(row) / 16 : 0;
    }
  }

  // In memory, `gap` chunks lie between each 128 bytes of a row and the next.
  template <bool AHEAD = false>
  __device__ void copy(uint32_t to, int k_step, int depth, unsigned gap = 0) const {
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      const int first = (k_step * SLABS + slab) * CHUNKS, chunk = first + chunk_;
      const bool inside = chunk * (128 / BITS) < depth;
      const uint4* column = base_ + (inside ? chunk + first / 8 * gap : 0);
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        const int offset = (slab * ROWS + pass * PASS_ROWS) * PITCH;
        // One asm block keeps this to three instructions. Past `depth`, it writes zeros.
        asm volatile(
            "{ .reg .pred live; .reg .u64 from; setp.lt.s32 live, %4, %5;"
            "  mad.wide.u32 from, %2, 16, %1;"
            "  @live cp.async.cg.shared.global%6 [%0], [from], 16, %3; }"
            ::"r"(to + place_ + offset), "l"(column), "r"(starts_[pass]), "r"(inside ? 16 : 0),
            "r"(pass * PASS_ROWS), "r"(rows_left_), "C"(L2Hint<AHEAD>::TEXT)
            : "memory");
      }
    }
  }

 private:
  static constexpr int PITCH = pitch_of(K, BITS), CHUNKS = PITCH / 16, SLABS = K * BITS / 8 / PITCH;
  static constexpr int PASS_ROWS = THREADS / CHUNKS, PASSES = ceil_div(ROWS, PASS_ROWS);
  static_assert(PASS_ROWS % 8 == 0, "each pass is swizzled alike");

  const uint4* base_;
  int chunk_, rows_left_, place_;
  uint32_t starts_[PASSES];  // in 16-byte chunks, which reaches 64 GiB
};
