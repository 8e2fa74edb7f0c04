// A weight format is a type in this folder. It says how large a stage is, how one is loaded, and
// how it becomes the MMA's A operand. The kernels know no more of it than this:
//
//   T                 The 16-bit type of the arithmetic.
//   bytes(rows, k)    The size of this many weights in a stage.
//   load_tile<C>      One thread loads a tile's stage by TMA, for the Hopper kernels.
//   TileCopier<C, n>  n threads do so by cp.async, for the portable kernels.
//   StripCopier<C>    A warp copies a strip's stage, if the format has direct kernels.
//   decode<C>         A warp turns its 16 rows of one slab into four fragments.
//   fetch<C>          Optional: the reads of `decode` alone, as a `Fetched` that it also takes.
//
// and the members of FormatDefaults. Formats that lie alike take their loaders from layouts/.
#pragma once

#include "common/async.cuh"
#include "common/mma.cuh"
#include "gemm/config.cuh"

// Which of the problem's `weight_scales` are applied to the sums.
enum class Scaling {
  none,
  rows,   // one for each weight row
  steps,  // one for each weight row and 128 of K
};

// Whether a kernel multiplies FP8 tokens by weights that have their scales among their codes. Its
// format then has an Fp8Slab<C>, and quantize_rows.cu makes its tokens.
template <class C> constexpr bool W4A8 = C::FP8_TOKENS && C::Format::SCALING != Scaling::steps;

// Whether `decode` gives a thread a run of a slab's K: the 16 from 16 (lane % 4), four for each MMA
// step. A sum has no order, so the kernel need only read its tokens alike.
template <class C> constexpr bool IN_RUNS = !C::FP8_TOKENS && C::Format::SCALING == Scaling::steps;

struct FormatDefaults {
  static constexpr Scaling SCALING = Scaling::none;
  static constexpr float GAIN = 1;         // decoded weights are this many times too small
  static constexpr bool DECODED = true;    // or else wgmma reads a stage as it is
  static constexpr bool SHUFFLES = false;  // whether the RowOrder may have a shuffle
  static constexpr bool SCALES_APART = false;

  // If SCALES_APART, THREADS threads copy the scales into a stage that `load_tile` fills.
  template <class C, int THREADS> struct ScaleCopier {
    __device__ ScaleCopier(const Problem&, const Tensors&, const Tile&, int) {}
    __device__ void copy(uint32_t, int) const {}
  };

  // For GEMM1, if `decode` leaves the rows in another order than `weight_row`'s: the weight row
  // that a row of the sums belongs to, and a thread's two sums as if they were in order.
  template <class C> __device__ static int row_of_sums(int row, const Problem&) { return row; }
  template <class C> __device__ static float2 in_order(float low, float high, const Problem&) {
    return {low, high};
  }
};

// One step along K of a tile, for `load_tile`.
struct TileStep {
  const CUtensorMap& map;
  const Problem& problem;
  const Tile& tile;
  int k_step;
  uint32_t stage;
  Barrier full;

  template <int BLOCKS = 1> __device__ void load(int offset, const int (&at)[5]) const {
    load_box<BLOCKS>(stage + offset, map, full, at,
                     l2_policy(problem.stream_weights && !(tile.readers & OTHERS)));
  }

  // Calls `load<BLOCKS>(share)` for those of the CLUSTER shares of the weights that this block
  // must load: all of them, or one for both blocks.
  template <int CLUSTER, class Load> __device__ void for_shares(Load load) const {
    if (CLUSTER > 1 && tile.readers & PARTNER) {
      return load.template operator()<CLUSTER>(blockIdx.x % CLUSTER);
    }
#pragma unroll
    for (int share = 0; share < CLUSTER; ++share) load.template operator()<1>(share);
  }
};

// One step along K of a strip, for a StripCopier.
struct StripStep {
  unsigned start;  // what the copier's `start` gave, plus the expert's offset
  int depth;       // the K that is left from here
  int strip;
  int expert;  // may be left out, unless SCALES_APART
};

// Offsets within the weights are in 16-byte chunks, which reaches 64 GiB.
__device__ inline unsigned chunks(int64_t bytes) { return bytes >> 4; }

// For `decode`, which takes the number of a block of 64 weight rows: this thread, among those that
// share the block. A strip is a block of one warp.
template <class C> __device__ int block_thread() {
  return threadIdx.x % (C::WEIGHT_ROWS == STRIP ? 32 : WARPGROUP);
}
