// The formats and arguments of every kernel that multiplies. Each computes
//   out[row, channel] = sum over k of tokens[row, k] * weights[expert, channel, k].
#pragma once

#include "common/index_math.h"
#include "common/numbers.cuh"
#include "common/ptx.cuh"

using T = VARIANT_DTYPE;  // of the output, and of the tokens unless they are FP8

enum class Format { dense, fp8, nvfp4, mxfp4, int4 };
constexpr Format FORMAT = Format::VARIANT_WEIGHTS;
constexpr bool FP8_TOKENS = VARIANT_FP8_TOKENS;

constexpr bool GEMM1 = VARIANT_GEMM == 1;  // gathers its tokens, and applies the activation
constexpr int TOKEN_BYTES = FP8_TOKENS ? 1 : 2, WEIGHT_BYTES = FORMAT == Format::fp8 ? 1 : 2;
constexpr int TILE_K = VARIANT_TILE_K, STAGES = VARIANT_STAGES;

// 4-bit weights lie in units of 64 rows by 64 K: their codes, and then their scales.
#ifdef VARIANT_PACKING
static_assert(VARIANT_PACKING == 1 && VARIANT_UNIT_ROWS == 64 && VARIANT_UNIT_K == 64);
constexpr int SCALE_GROUP = VARIANT_SCALE_GROUP;
#else
constexpr int SCALE_GROUP = 64;
#endif
constexpr bool FP4 = FORMAT == Format::nvfp4 || FORMAT == Format::mxfp4;
constexpr bool FOUR_BIT = FP4 || FORMAT == Format::int4;
constexpr int UNIT_CODE_BYTES = 64 * 64 / 2,
              UNIT_SCALE_BYTES = 64 * 64 / SCALE_GROUP * (FP4 ? 1 : 2);
constexpr int UNIT_BYTES = UNIT_CODE_BYTES + UNIT_SCALE_BYTES;
constexpr float FP4_GAIN = 128;

// Steps, in elements, through a tensor that has a value for each weight row.
struct RowStrides {
  int64_t expert, half, channel;

  __device__ int64_t of(int e, WeightRow row) const {
    return e * expert + row.half * half + row.channel * channel;
  }
};

// h = g * sigmoid(alpha * g * P(g * g)) * m, where g = min(gate, limit). The polynomial P makes it
// SiLU, either GELU or ReLU. m is clamp(up, limit) + beta if gated, g if squared, and else 1.
struct Activation {
  bool plain_swiglu;  // none of the constants matters
  bool squared;
  float alpha, beta, limit;
  float p0, p1, p2, p3, p4;
};

// Steps through the weights' FP32 scales. One of their rows serves 2^shift rows of the weights.
struct WeightScales {
  int expert, row, column;
  int shift;
  int half_rows, channel_rows;  // from a half and a channel to the weights' row
};

// Steps through the scales of FP8 tokens.
struct TokenScales {
  int64_t offset;  // bytes
  int token, column;
};

// Where GEMM1 puts its results in FP8, which is the start of the workspace, if GEMM2 needs that.
struct Requantize {
  bool wanted;
  int rows;
  int64_t scales, counters;  // byte offsets of [groups, rows] arrays
};

struct Problem {
  int channels;  // of the output
  int depth;     // K
  int top_k;
  bool gated, up_first;
  FloatType bias_type;
  RowStrides bias_strides, weight_strides;
  WeightScales weight_scales;
  Activation activation;
  bool scale_rows;       // by the routing weight: GEMM1's input, or GEMM2's output
  int64_t token_stride;  // bytes, as are the weights' strides
  bool stream_weights;   // have L2 evict first those that only one block reads
  int table_capacity;
  int64_t token_offset, out_offset;        // bytes from `tokens` and `out`
  int64_t table, row_slots, slot_weights;  // byte offsets into the workspace
  TokenScales token_scales;
  Requantize requantize;

  __device__ int k_steps() const { return ceil_div(depth, TILE_K); }

  // For a row of the tiles. One past the last channel gets that channel's scale.
  __device__ unsigned weight_scale_index(int expert, int row) const {
    const WeightRow w = weight_row(row, gated);
    const WeightScales& s = weight_scales;
    const int stored = w.half * s.half_rows + min(w.channel, channels - 1) * s.channel_rows;
    return expert * s.expert + (stored >> s.shift) * s.row;
  }
};

struct Tensors {
  void* workspace;
  void* out;
  const void* bias;
  const float *alphas, *betas, *limits;  // per expert, in place of the Activation's own
  const float* fixed_scales;             // per expert, if GEMM2's input has static scales
  const float* weight_scales;            // FP8's, or NVFP4's global ones
  void* token_scales;
};
