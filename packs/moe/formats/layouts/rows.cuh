// Weights of BITS bits that lie in rows along K, in any RowOrder, whole or cut into blocks.
#pragma once

#include "common/gather.cuh"
#include "formats/format.cuh"

template <int BITS> struct Rows : FormatDefaults {
  static constexpr bool SHUFFLES = true;

  static INDEX_MATH int bytes(int rows, int k) { return rows * k * BITS / 8; }

  // One box puts the rows in the tile's order, since the map's axes are
  //   with a gate      (k, row, half, group of 16 weight rows, expert)
  //   shuffled         (k, hand, place in the hand, group of all hands, expert)
  //   and otherwise    (k, row, none, none, expert).
  // Blocks along K lie further along the fourth. 4-bit weights count as bytes.
  template <class C> __device__ static void load_tile(const TileStep& step) {
    constexpr int SHARE = C::WEIGHT_ROWS / C::CLUSTER;  // the rows of a box
    constexpr int PITCH = pitch_of(C::TILE_K, BITS), SLABS = bytes(1, C::TILE_K) / PITCH;
    const Problem& problem = step.problem;
    const int shuffle = C::GEMM1 && problem.gated ? 1 : problem.rows.shuffle;
    const int block_groups = problem.weight_strides.block_groups;
    step.full.arrive_expecting(bytes(C::WEIGHT_ROWS, C::TILE_K));
    step.for_shares<C::CLUSTER>([&]<int BLOCKS>(int share) {
      const int first = share * SHARE, row = step.tile.channel_tile * C::WEIGHT_ROWS + first;
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        const unsigned byte = (step.k_step * SLABS + slab) * PITCH;
        const int k = (block_groups ? byte % ROW_BYTES : byte) / ceil_div(BITS, 8);
        const int group = (shuffle ? row >> (3 + shuffle) : 0) + byte / ROW_BYTES * block_groups;
        step.load<BLOCKS>((slab * C::WEIGHT_ROWS + first) * PITCH,
                          {k, shuffle ? 0 : row, 0, group, step.tile.expert});
      }
    });
  }

  template <class C, int THREADS> class TileCopier {
   public:
    __device__ TileCopier(const char* expert, const Problem& problem, const Tile& tile)
        : TileCopier(expert, problem, tile.channel_tile * C::WEIGHT_ROWS) {}

    __device__ void copy(uint32_t stage, int k_step) const {
      const unsigned gap = block_chunks(problem_) - ROW_BYTES / 16;
      rows_.template copy</*AHEAD=*/true>(stage, k_step, problem_.depth, gap);
    }

   private:
    __device__ TileCopier(const char* expert, const Problem& problem, int first)
        : problem_(problem),
          rows_(expert, threadIdx.x, min(C::WEIGHT_ROWS, problem.weight_rows() - first),
                [&](int row) { return row_offset<C>(problem, first + row); }) {}

    const Problem& problem_;
    Gather<C::WEIGHT_ROWS, C::TILE_K, BITS, THREADS> rows_;
  };

  // A RowOrder moves the rows of every strip alike, so a lane works out its offsets once.
  template <class C> class StripCopier {
    static_assert(bytes(1, C::TILE_K) == ROW_BYTES);

   public:
    __device__ StripCopier(const Problem& problem, const Tensors&) : problem_(problem) {
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        offsets_[pass] = kept(chunks(row_offset<C>(problem, 4 * pass + lane() / 8)) + lane() % 8);
      }
    }

    __device__ static unsigned start(const Problem& problem, int strip, int k_step) {
      return chunks(row_offset<C>(problem, strip * STRIP)) + k_step * block_chunks(problem);
    }

    __device__ void copy(uint32_t stage, const char* weights, const StripStep& step) const {
      const bool inside = int(lane() % 8 * (128 / BITS)) < step.depth;
      const int rows = problem_.weight_rows() - step.strip * STRIP;
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        copy_chunk(stage + swizzled(4 * pass + lane() / 8, lane() % 8),
                   weights + uint64_t{step.start + offsets_[pass]} * 16,
                   inside && (pass < 2 || rows > 8));
      }
    }

   private:
    static constexpr int PASSES = STRIP / 4;

    __device__ static unsigned lane() { return threadIdx.x % 32; }

    const Problem& problem_;
    unsigned offsets_[PASSES];
  };

  // For weights of the tokens' own type: MMA step k of a slab.
  template <class C>
  __device__ static void read(Fragment& a, uint32_t stage, int block, int slab, int k) {
    const int thread = block_thread<C>(), row = 64 * block + thread / 32 * 16 + thread % 16;
    load_matrices(a, stage + slab * C::WEIGHT_ROWS * ROW_BYTES +
                         swizzled(row, 2 * k + thread / 16 % 2));
  }

  template <class C>
  __device__ static void decode(Fragment (&a)[4], const Problem&, uint32_t stage, int block,
                                int slab) {
#pragma unroll
    for (int k = 0; k < 4; ++k) read<C>(a[k], stage, block, slab, k);
  }

 private:
  template <class C> __device__ static int64_t row_offset(const Problem& problem, int row) {
    return problem.stored_row<C>(row) * problem.weight_strides.row;
  }

  __device__ static unsigned block_chunks(const Problem& problem) {
    return chunks(problem.weight_strides.block ? problem.weight_strides.block : ROW_BYTES);
  }
};
