// 16-bit weights, [experts, k, n]. The RowOrder is of their columns, and the `row` stride is K's.
//
// A stage holds panels of 64 columns, each with a row of 128 bytes for each k. If gate and up lie
// apart, the panels take them in turn. A strip would read only 32 bytes of each row, so there are
// no direct kernels.
#pragma once

#include "formats/format.cuh"

namespace formats {

template <class Type> struct dense_transposed : FormatDefaults {
  using T = Type;

  static INDEX_MATH int bytes(int rows, int k) { return rows * k * 2; }

  // The map's axes are (column, k, none, none, expert).
  template <class C> __device__ static void load_tile(const TileStep& step) {
    constexpr int SHARE = C::WEIGHT_ROWS / 64 / C::CLUSTER;  // panels
    step.full.arrive_expecting(bytes(C::WEIGHT_ROWS, C::TILE_K));
    step.for_shares<C::CLUSTER>([&]<int BLOCKS>(int share) {
#pragma unroll
      for (int p = 0; p < SHARE; ++p) {
        const int panel = share * SHARE + p, row = first_row<C>(step.problem, step.tile, panel);
        const int column = step.problem.stored_row<C>(row);
        step.load<BLOCKS>(panel * bytes(64, C::TILE_K),
                          {column, step.k_step * C::TILE_K, 0, 0, step.tile.expert});
      }
    });
  }

  template <class C, int THREADS> class TileCopier {
   public:
    __device__ TileCopier(const char* expert, const Problem& problem, const Tile& tile)
        : problem_(problem), expert_(expert), tile_(tile) {}

    __device__ void copy(uint32_t stage, int k_step) const {
      const int chunk = threadIdx.x % 8;
#pragma unroll
      for (int panel = 0; panel < C::WEIGHT_ROWS / 64; ++panel) {
        const int row = first_row<C>(problem_, tile_, panel);
        const bool exists = row + chunk * (apart<C>(problem_) ? 16 : 8) < problem_.weight_rows();
        const char* from = expert_ + problem_.stored_row<C>(row) * 2 + chunk * 16;
#pragma unroll
        for (int first = 0; first < C::TILE_K; first += THREADS / 8) {
          const int own = first + threadIdx.x / 8, k = k_step * C::TILE_K + own;
          const bool inside = exists && k < problem_.depth;
          copy_chunk(stage + panel * bytes(64, C::TILE_K) + swizzled(own, chunk),
                     inside ? from + k * problem_.weight_strides.row : expert_, inside);
        }
      }
    }

   private:
    const Problem& problem_;
    const char* expert_;
    const Tile& tile_;
  };

  template <class C>
  __device__ static void decode(Fragment (&a)[4], const Problem& problem, uint32_t stage, int block,
                                int slab) {
    const int thread = block_thread<C>(), warp = thread / 32, half = thread / 8 % 2;
    const int panel = apart<C>(problem) ? block / 2 * 2 + half : block;
    const int chunk = apart<C>(problem) ? block % 2 * 4 + warp : 2 * warp + half;
    const uint32_t first =
        stage + panel * bytes(64, C::TILE_K) + swizzled(thread / 16 % 2 * 8 + thread % 8, chunk);
#pragma unroll
    for (int k = 0; k < 4; ++k) load_matrices<true>(a[k], first + (64 * slab + 16 * k) * ROW_BYTES);
  }

  // Where gate and up alternate, the sums have them so too.
  template <class C> __device__ static int row_of_sums(int row, const Problem& problem) {
    return problem.gated && !apart<C>(problem) ? shuffled(row, 1) : row;
  }

  // A thread then has rows g and g + 8 of 16, and needs 2 g and 2 g + 1. They are not put back in
  // the accumulators, since ptxas would then serialize the wgmmas.
  template <class C>
  __device__ static float2 in_order(float low, float high, const Problem& problem) {
    const int lane = threadIdx.x % 32;
    const bool moves = problem.gated && !apart<C>(problem);
    const bool odd = moves && lane / 4 % 2, late = moves && lane >= 16;
    const int source = moves ? lane / 4 % 4 * 8 + late * 4 + lane % 4 : lane;
    const float first = __shfl_sync(ALL_LANES, odd ? high : low, source);
    const float second = __shfl_sync(ALL_LANES, odd ? low : high, source ^ 4 * moves);
    return late ? float2{second, first} : float2{first, second};
  }

 private:
  template <class C> __device__ static bool apart(const Problem& problem) {
    static_assert(C::TRANSPOSED && C::WEIGHT_ROWS % 128 == 0);
    return C::GEMM1 && problem.gated && problem.rows.channel == 1;
  }

  // The weight row in a panel's first column.
  template <class C>
  __device__ static int first_row(const Problem& problem, const Tile& tile, int panel) {
    const int within = apart<C>(problem) ? panel / 2 * 128 + panel % 2 * 8 : panel * 64;
    return tile.channel_tile * C::WEIGHT_ROWS + within;
  }
};

}  // namespace formats
