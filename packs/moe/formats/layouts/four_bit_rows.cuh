// 4-bit weights as Blackwell's kernels take them: codes in rows, and the scales apart, swizzled.
// layouts/codes.cuh says what Codes has.
//
// Four of a row's scales lie together in memory, as a quad. In a stage the scales follow the codes,
// by quad and then by weight row.
#pragma once

#include "formats/layouts/codes.cuh"
#include "formats/layouts/rows.cuh"

template <class Codes> class FourBitRows : public Rows<4> {
  static constexpr int QUAD_K = 4 * Codes::GROUP, QUAD_BYTES = 4 * Codes::SCALE_BYTES;

 public:
  using T = typename Codes::T;
  static constexpr Scaling SCALING = Codes::SCALING;
  static constexpr float GAIN = Codes::GAIN;
  static constexpr bool SCALES_APART = true;

  static INDEX_MATH int bytes(int rows, int k) { return coded_bytes<Codes>(rows, k); }

  template <class C, int THREADS> class ScaleCopier {
   public:
    __device__ ScaleCopier(const Problem& problem, const Tensors& tensors, const Tile& tile,
                           int thread)
        : ScaleCopier(problem, tensors, tile.expert, tile.channel_tile * ROWS, thread) {}

    __device__ ScaleCopier(const Problem& problem, const Tensors& tensors, int expert,
                           int first_row, unsigned thread)
        : problem_(problem),
          scales_(at_offset<char>(tensors.group_scales,
                                  expert * problem.group_scales.expert * Codes::SCALE_BYTES)),
          thread_(thread) {
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        const unsigned row = problem.scale_row<C>(first_row + pass * THREADS + thread % ROWS);
        starts_[pass] = swizzled_scale(row, 0, problem.group_scales.columns);
      }
    }

    // Past the end of K the codes are zeros, so any finite scale serves.
    __device__ void copy(uint32_t stage, int k_step) const {
      const uint32_t to = stage + Rows::bytes(ROWS, C::TILE_K) + thread_ * QUAD_BYTES;
#pragma unroll
      for (int first = 0; first < QUADS; first += TEAMS) {
        const int own = first + (TEAMS > 1 ? thread_ / ROWS : 0), quad = k_step * QUADS + own;
        const unsigned along = quad * QUAD_K < problem_.depth ? quad * swizzled_scale(0, 4, 0) : 0;
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
          copy_word<QUAD_BYTES>(to + (first * ROWS + pass * THREADS) * QUAD_BYTES,
                                scales_ + uint64_t{starts_[pass] + along} * Codes::SCALE_BYTES);
        }
      }
    }

   private:
    static constexpr int ROWS = C::WEIGHT_ROWS, QUADS = C::TILE_K / QUAD_K;
    static constexpr int PASSES = ceil_div(ROWS, THREADS), TEAMS = ceil_div(THREADS, ROWS);
    static_assert(C::TILE_K % (QUAD_K * TEAMS) == 0 && PASSES * THREADS == TEAMS * ROWS);

    const Problem& problem_;
    const char* scales_;
    unsigned thread_, starts_[PASSES];
  };

  template <class C> class StripCopier : public Rows::StripCopier<C> {
   public:
    __device__ StripCopier(const Problem& problem, const Tensors& tensors)
        : Rows::StripCopier<C>(problem, tensors), problem_(problem), tensors_(tensors) {}

    __device__ void copy(uint32_t stage, const char* weights, const StripStep& step) const {
      Rows::StripCopier<C>::copy(stage, weights, step);
      ScaleCopier<C, 32>(problem_, tensors_, step.expert, step.strip * STRIP, threadIdx.x % 32)
          .copy(stage, unsigned(problem_.depth - step.depth) / C::TILE_K);
    }

   private:
    const Problem& problem_;
    const Tensors& tensors_;
  };

  // A thread needs one byte of each word of its two rows.
  template <class C>
  __device__ static void decode(Fragment (&a)[4], const Problem&, uint32_t stage, int block,
                                int slab) {
    constexpr int ROWS = C::WEIGHT_ROWS, PITCH = pitch_of(C::TILE_K, 4);
    static_assert(C::TILE_K <= 2 * ROW_BYTES);
    const int thread = block_thread<C>(), row = 64 * block + thread / 32 * 16 + thread % 32 / 4;
    const int quad = slab * 64 / QUAD_K,
              byte = slab * 64 % QUAD_K / Codes::GROUP * Codes::SCALE_BYTES;
    const uint32_t quads = stage + Rows::bytes(ROWS, C::TILE_K) + quad * ROWS * QUAD_BYTES;
    uint32_t words[2][8], of_row[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      read_words<1>(of_row + h, quads + (row + 8 * h) * QUAD_BYTES + byte / 4 * 4);
      read_words<4>(words[h], stage + swizzled<PITCH>(row, 2 * slab) + 8 * h * PITCH);
      read_words<4>(words[h] + 4, stage + swizzled<PITCH>(row, 2 * slab + 1) + 8 * h * PITCH);
    }
    const auto by_group = [&](bool upper) {
      const int picks = Codes::SCALE_BYTES == 2 ? 0x5410 : 0x5140;
      return Codes::checked(__byte_perm(of_row[0], of_row[1], picks + upper * 0x2222));
    };
    const uint32_t scales[2] = {by_group(byte % 4), by_group(true)}, pick = 0x4440 + thread % 4;
    decode_slab<Codes>(a, scales, [&](int k, int j) {
      return Codes::from_byte(__byte_perm(words[j % 2][2 * k + j / 2], 0, pick));
    });
  }
};
