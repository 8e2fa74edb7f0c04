// One warp's step: a strip of 16 weight rows by TILE_K, times one token.
#pragma once

#include "common/fp8.cuh"
#include "direct/share.cuh"
#include "gemm/decode.cuh"
#include "gemm/mma.cuh"

constexpr bool ROW_SCALES = FORMAT == Format::fp8 || FORMAT == Format::nvfp4;

constexpr int STEP_BYTES = FOUR_BIT ? TILE_K / 64 * UNIT_BYTES : ROW_BYTES;  // along the weights

static_assert(TILE_K == (FOUR_BIT ? 2 * ROW_BYTES : ROW_BYTES / WEIGHT_BYTES));
static_assert(FP8_TOKENS == (FORMAT == Format::fp8));

// A warp's own place in shared memory. Copies fill it with zeros past the end of K.
class Stage {
  static constexpr int UNITS = 4, CODES = UNIT_CODE_BYTES / 4, SCALES = UNIT_SCALE_BYTES / 4;
  static constexpr int SCALES_AT = STRIP * ROW_BYTES;
  static constexpr int TOKEN_AT = SCALES_AT + FOUR_BIT * UNITS * SCALES;
  static constexpr int ROW_SCALES_AT = TOKEN_AT + TILE_K * sizeof(T);

 public:
  static constexpr int BYTES = round_up(ROW_SCALES_AT + ROW_SCALES * STRIP * 4, ROW_BYTES);

  __device__ explicit Stage(char* shared) : shared_(shared), lane_(threadIdx.x % 32) {}

  // `strip` is the start of this step in the strip's first row, or in its first unit. `depth` and
  // `channels` count from there.
  __device__ void copy_weights(const char* strip, const Problem& problem, int depth, int channels,
                               int quarter) const {
    if constexpr (FOUR_BIT) {
      const char* codes = strip + quarter * CODES + lane_ * 16;
#pragma unroll
      for (int unit = 0; unit < UNITS; ++unit) {
        copy_chunk(at(unit * CODES + lane_ * 16), codes + unit * UNIT_BYTES, unit * 64 < depth);
      }
      const int unit = lane_ * 16 / SCALES, byte = quarter * SCALES + lane_ * 16 % SCALES;
      if (unit < UNITS) {
        copy_chunk(at(SCALES_AT + lane_ * 16), strip + (unit * UNIT_BYTES + UNIT_CODE_BYTES + byte),
                   unit * 64 < depth);
      }
    } else {
      const RowStrides& strides = problem.weight_strides;
      const bool inside = int(lane_ % 8 * 16) < depth * WEIGHT_BYTES;
      const char* first = strip + (lane_ / 8 * strides.channel + lane_ % 8 * 16);
#pragma unroll
      for (int row = 0; row < STRIP; row += 4) {
        const WeightRow place = weight_row(row, problem.gated);
        copy_chunk(at(swizzled(row + lane_ / 8, lane_ % 8)), first + strides.of(0, place),
                   inside && place.channel < channels);
      }
    }
  }

  // `first` and `second` belong to the strip's rows 0 and 8.
  __device__ void copy_row_scales(const float* first, const float* second,
                                  const WeightScales& scales) const {
    const int step = scales.shift ? 0 : scales.channel_rows * scales.row;
    if (lane_ < STRIP) {
      copy_word(at(ROW_SCALES_AT + lane_ * 4), (lane_ < 8 ? first : second) + lane_ % 8 * step);
    }
  }

  // Through L1, since the block's other strips need the same values.
  __device__ void copy_token(const uint4* token, int depth) const {
    if (lane_ * 8 >= TILE_K) return;
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(at(TOKEN_AT + lane_ * 16)),
                 "l"(token + lane_), "r"(int(lane_ * 8) < depth ? 16 : 0)
                 : "memory");
  }

  // The sums of rows `lane / 4` and `lane / 4 + 8`. The token fills all the MMA's eight columns.
  __device__ float2 multiply(const float* fixed_scale) const {
    const float gain = FP8_TOKENS ? quantize_token(fixed_scale) : FP4 ? FP4_GAIN : 1.0f;
    float sums[2][4] = {};  // two, so that an MMA need not wait for the one before it
    const auto two_steps = [&](int first, const Fragment& even, const Fragment& odd) {
      uint32_t b[4];
      load_matrices(b, at(TOKEN_AT + first * 32 + lane_ / 8 * 16));
      mma(sums[0], even, b[0], b[1]);
      mma(sums[1], odd, b[2], b[3]);
    };
#pragma unroll
    for (int unit = 0; unit < (FOUR_BIT ? UNITS : 1); ++unit) {
      Fragment a[4];
      if constexpr (FOUR_BIT) {
        const Unit codes(at(unit * CODES), at(SCALES_AT + unit * SCALES), lane_);
#pragma unroll
        for (int k = 0; k < 4; ++k) codes.decode(k, a[k]);
      } else {
#pragma unroll
        for (int k = 0; k < 4; ++k)
          load_matrices(a[k], at(swizzled(lane_ % 16, 2 * k + lane_ / 16)));
      }
      two_steps(4 * unit, a[0], a[1]);
      two_steps(4 * unit + 2, a[2], a[3]);
    }
    const auto sum = [&](int half) {
      const float* scales = at_offset<float>(shared_, ROW_SCALES_AT);
      const float scale = ROW_SCALES ? scales[lane_ / 4 + 8 * half] : 1.0f;
      return (sums[0][2 * half] + sums[1][2 * half]) * (scale * gain);
    };
    return {sum(0), sum(1)};
  }

 private:
  __device__ uint32_t at(int offset) const { return shared_address(shared_) + offset; }

  // In place. Returns the scale.
  __device__ float quantize_token(const float* fixed_scale) const {
    const uint4 bits = at_offset<uint4>(shared_, TOKEN_AT)[lane_ % GROUP_LANES];
    const Fp8Chunk result = quantize_chunk(unpack_chunk<T>(bits), fixed_scale);
    __syncwarp();
    if (lane_ < GROUP_LANES) at_offset<uint2>(shared_, TOKEN_AT)[lane_] = result.codes;
    __syncwarp();
    return result.scale;
  }

  char* shared_;
  unsigned lane_;
};
