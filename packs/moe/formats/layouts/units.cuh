// Weights as `moe.prepare` lays them out: packing 1, in the order in which threads read them.
//
// A unit is 64 weight rows by 64 K. It has a plane of codes, which is 16 bytes for each of 128
// threads, or two planes if they are 8-bit. Then for each four threads come the scales of their two
// rows, and a word of any zero points. The `row` stride leads to the next 64 rows.
// layouts/codes.cuh says what Codes has.
#pragma once

#include "formats/layouts/codes.cuh"

template <class Codes> class Units : public FormatDefaults {
  static constexpr int PLANE = WARPGROUP * 16, PLANES = Codes::BITS / 4, CODES = PLANES * PLANE;
  static constexpr int UNIT = coded_bytes<Codes>(64, 64), SCALES = UNIT - CODES;
  static_assert(UNIT % ROW_BYTES == 0);

 public:
  using T = typename Codes::T;
  static constexpr Scaling SCALING = Codes::SCALING;
  static constexpr float GAIN = Codes::GAIN;

  static INDEX_MATH int bytes(int rows, int k) { return coded_bytes<Codes>(rows, k); }

  // The map's axes are (128 bytes, their place along K, 64 rows, none, expert). Past the ends it
  // gives zeros, which decode to zeros.
  template <class C> __device__ static void load_tile(const TileStep& step) {
    static_assert(C::CLUSTER == 1);
    step.full.arrive_expecting(bytes(C::WEIGHT_ROWS, C::TILE_K));
    step.load(0, {0, step.k_step * (bytes(64, C::TILE_K) / ROW_BYTES),
                  step.tile.channel_tile * (C::WEIGHT_ROWS / 64), 0, step.tile.expert});
  }

  // A stage's chunks are dealt out to the threads in order.
  template <class C, int THREADS> class TileCopier {
   public:
    __device__ TileCopier(const char* expert, const Problem& problem, const Tile& tile)
        : first_(expert + tile.channel_tile * BLOCKS * problem.weight_strides.row) {
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        const unsigned place = (pass * THREADS + threadIdx.x) * 16;
        const int block = place / SPAN, byte = place % SPAN;
        const bool exists = (tile.channel_tile * BLOCKS + block) * 64 < problem.weight_rows();
        starts_[pass] = block * unsigned(problem.weight_strides.row) + byte;
        lengths_[pass] = exists ? ceil_div(problem.depth, 64) * UNIT - byte : 0;
      }
    }

    // Units past the ends become zeros.
    __device__ void copy(uint32_t stage, int k_step) const {
      const int along = k_step * SPAN;
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        const unsigned place = (pass * THREADS + threadIdx.x) * 16;
        if ((pass + 1) * THREADS * 16 > BLOCKS * SPAN && place >= BLOCKS * SPAN) continue;
        copy_chunk(stage + place, first_ + (starts_[pass] + along), along < lengths_[pass]);
      }
    }

   private:
    static constexpr int BLOCKS = C::WEIGHT_ROWS / 64, SPAN = C::TILE_K / 64 * UNIT;
    static constexpr int PASSES = ceil_div(BLOCKS * SPAN, THREADS * 16);

    const char* first_;
    unsigned starts_[PASSES];
    int lengths_[PASSES];  // the bytes from each start to the end of K
  };

  // A strip is a quarter of each unit's planes and scales. Its stage has all the codes first.
  template <class C> struct StripCopier {
    static_assert(C::SLABS * SCALES / 4 <= 32 * 16, "a lane copies one chunk of the scales");

    __device__ StripCopier(const Problem&, const Tensors&) {}

    __device__ static unsigned start(const Problem& problem, int strip, int k_step) {
      return chunks(strip / 4 * problem.weight_strides.row) + k_step * (C::SLABS * UNIT / 16);
    }

    __device__ void copy(uint32_t stage, const char* weights, const StripStep& step) const {
      const unsigned own = threadIdx.x % 32 * 16;
      const int quarter = step.strip & 3;
      const char* first = weights + uint64_t{step.start} * 16;
      const char* codes = first + quarter * (PLANE / 4) + own;
#pragma unroll
      for (int plane = 0; plane < C::SLABS * PLANES; ++plane) {
        const int unit = plane / PLANES;
        copy_chunk(stage + plane * (PLANE / 4) + own,
                   codes + (unit * UNIT + plane % PLANES * PLANE), unit * 64 < step.depth);
      }
      const int unit = own / (SCALES / 4), byte = quarter * (SCALES / 4) + own % (SCALES / 4);
      if (unit < C::SLABS) {
        copy_chunk(stage + C::SLABS * (CODES / 4) + own, first + (unit * UNIT + CODES + byte),
                   unit * 64 < step.depth);
      }
    }
  };

  // A thread's share of a unit, as it lies.
  struct Fetched {
    uint32_t codes[4 * PLANES], scales[2], zeros;
  };

  template <class C> __device__ static Fetched fetch(uint32_t stage, int block, int slab) {
    constexpr bool WHOLE = C::WEIGHT_ROWS != STRIP;
    const uint32_t unit = stage + (WHOLE ? (block * C::SLABS + slab) * UNIT : slab * (CODES / 4));
    const uint32_t rest = WHOLE ? unit + CODES : stage + (C::SLABS * CODES + slab * SCALES) / 4;
    const int thread = block_thread<C>();
    Fetched fetched;
    read_words<4>(fetched.codes, unit + thread * 16);
    if constexpr (PLANES == 2) {
      read_words<4>(fetched.codes + 4, unit + thread * 16 + (WHOLE ? PLANE : PLANE / 4));
    }
    const uint32_t own = rest + thread / 4 * (SCALES / 32);
    if constexpr (Codes::ZERO_POINTS) {
      fetched.zeros = read_with_zeros(fetched.scales, own);
    } else {
      read_words<SCALES / 128>(fetched.scales, own);
    }
    return fetched;
  }

  __device__ static void decode(Fragment (&a)[4], const Fetched& fetched) {
    decode_slab<Codes>(a, fetched.scales, [&](int k, int j) {
      if constexpr (Codes::ZERO_POINTS) {
        return Codes::from_unit(fetched.codes[k], j, fetched.zeros, k * 16 / Codes::GROUP);
      } else {
        return Codes::from_unit(fetched.codes[j * PLANES / 4 * 4 + k], j);
      }
    });
  }

  template <class C>
  __device__ static void decode(Fragment (&a)[4], const Problem&, uint32_t stage, int block,
                                int slab) {
    decode(a, fetch<C>(stage, block, slab));
  }

  // For W4A8: a thread's share of two units, which have the same scales. A byte of its codes has
  // one of each of its two rows, and the tokens' channels are in the order of those bytes.
  template <class C> class Fp8Slab {
   public:
    static constexpr float GAIN = Codes::FP8_GAIN;

    __device__ Fp8Slab(uint32_t stage, int block, int slab) {
      const uint32_t first = stage + (block * C::SLABS + slab) * 2 * UNIT;
      const int thread = block_thread<C>();
      read_words<4>(codes_, first + thread * 16);
      read_words<4>(codes_ + 4, first + UNIT + thread * 16);
      read_words<1>(&scales_, first + CODES + thread / 4 * (SCALES / 32));
    }

    __device__ float2 scales() const { return unpack_pair<T>(scales_); }

    __device__ void decode(Fragment& a, int k) const {
#pragma unroll
      for (int j = 0; j < 4; ++j) a[j] = Codes::to_fp8(codes_[2 * k + j / 2], j % 2);
    }

   private:
    uint32_t codes_[8], scales_;
  };

 private:
  // Gives the word of zero points. Three words are not aligned for any wider read.
  __device__ static uint32_t read_with_zeros(uint32_t (&scales)[2], uint32_t address) {
    if constexpr (Codes::GROUP == 64) {
      read_words<2>(scales, address);
      return scales[1];
    } else {
      uint32_t zeros;
      read_words<1>(&zeros, address + 8);
      read_words<1>(scales, address);
      read_words<1>(scales + 1, address + 4);
      return zeros;
    }
  }
};
