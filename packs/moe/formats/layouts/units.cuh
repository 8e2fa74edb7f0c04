// 4-bit weights as `moe.prepare` lays them out: packing 1, in the order in which threads read them.
//
// A unit is 64 weight rows by 64 K. It has 16 bytes of codes for each of 128 threads, and then for
// each four threads the scales of their two rows. The `row` stride leads to the next 64 rows.
// layouts/four_bit.cuh says what Codes has.
#pragma once

#include "formats/layouts/four_bit.cuh"

template <class Codes> class Units : public FormatDefaults {
  static constexpr int UNIT = four_bit_bytes<Codes>(64, 64), CODES = 64 * 64 / 2;
  static constexpr int SCALES = UNIT - CODES;

 public:
  using T = typename Codes::T;
  static constexpr Scaling SCALING = Codes::SCALING;
  static constexpr float GAIN = Codes::GAIN;

  static INDEX_MATH int bytes(int rows, int k) { return four_bit_bytes<Codes>(rows, k); }

  // The map's axes are (128 bytes, their place along K, 64 rows, none, expert). Past the ends it
  // gives zeros, which decode to zeros.
  template <class C> __device__ static void load_tile(const TileStep& step) {
    static_assert(C::CLUSTER == 1);
    step.full.arrive_expecting(bytes(C::WEIGHT_ROWS, C::TILE_K));
    step.load(0, {0, step.k_step * (bytes(64, C::TILE_K) / ROW_BYTES),
                  step.tile.channel_tile * (C::WEIGHT_ROWS / 64), 0, step.tile.expert});
  }

  template <class C, int THREADS> class TileCopier {
   public:
    __device__ TileCopier(const char* expert, const Problem& problem, const Tile& tile)
        : problem_(problem), expert_(expert), first_block_(tile.channel_tile * BLOCKS) {}

    // Units past the ends become zeros.
    __device__ void copy(uint32_t stage, int k_step) const {
      const int left = (ceil_div(problem_.depth, 64) - k_step * C::SLABS) * UNIT;
#pragma unroll
      for (int block = 0; block < BLOCKS; ++block) {
        const bool exists = (first_block_ + block) * 64 < problem_.weight_rows();
        const char* from =
            expert_ + (first_block_ + block) * problem_.weight_strides.row + k_step * SPAN;
        for (int byte = threadIdx.x * 16; byte < SPAN; byte += THREADS * 16) {
          const bool inside = exists && byte < left;
          copy_chunk(stage + block * SPAN + byte, inside ? from + byte : expert_, inside);
        }
      }
    }

   private:
    static constexpr int BLOCKS = C::WEIGHT_ROWS / 64, SPAN = C::SLABS * UNIT;

    const Problem& problem_;
    const char* expert_;
    int first_block_;
  };

  // A strip is a quarter of each unit's codes and scales. Its stage has all the codes first.
  template <class C> struct StripCopier {
    __device__ StripCopier(const Problem&, const Tensors&) {}

    __device__ static unsigned start(const Problem& problem, int expert, int strip, int k_step) {
      const WeightStrides& strides = problem.weight_strides;
      return chunks(expert * strides.expert + strip / 4 * strides.row) +
             k_step * (C::SLABS * UNIT / 16);
    }

    __device__ void copy(uint32_t stage, const char* weights, const StripStep& step) const {
      const unsigned own = threadIdx.x % 32 * 16;
      const int quarter = step.strip & 3;
      const char* first = weights + uint64_t{step.start} * 16;
      const char* codes = first + quarter * (CODES / 4) + own;
#pragma unroll
      for (int unit = 0; unit < C::SLABS; ++unit) {
        copy_chunk(stage + unit * (CODES / 4) + own, codes + unit * UNIT, unit * 64 < step.depth);
      }
      const int unit = own / (SCALES / 4), byte = quarter * (SCALES / 4) + own % (SCALES / 4);
      if (unit < C::SLABS) {
        copy_chunk(stage + C::SLABS * (CODES / 4) + own, first + (unit * UNIT + CODES + byte),
                   unit * 64 < step.depth);
      }
    }
  };

  template <class C>
  __device__ static void decode(Fragment (&a)[4], const Problem&, uint32_t stage, int block,
                                int slab) {
    constexpr bool WHOLE = C::WEIGHT_ROWS != STRIP;
    const uint32_t unit = stage + (WHOLE ? (block * C::SLABS + slab) * UNIT : slab * (CODES / 4));
    const uint32_t rest = WHOLE ? unit + CODES : stage + (C::SLABS * CODES + slab * SCALES) / 4;
    const int thread = block_thread<C>();
    uint32_t codes[4], scales[2];
    read_words<4>(codes, unit + thread * 16);
    read_words<SCALES / 128>(scales, rest + thread / 4 * (SCALES / 32));
    decode_slab<Codes>(a, scales, [&](int k, int j) { return Codes::from_unit(codes[k], j); });
  }
};
