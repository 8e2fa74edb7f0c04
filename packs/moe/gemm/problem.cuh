// The arguments of every kernel that multiplies. Each computes
//   out[row, channel] = sum over k of tokens[row, k] * weights[expert, channel, k].
#pragma once

#include "common/index_math.h"
#include "common/numbers.cuh"
#include "common/ptx.cuh"

// In bytes. `row` leads to the next stored row, or to what the format has in its place.
struct WeightStrides {
  int64_t expert, row;
  // If rows are cut into blocks of 128 bytes, this leads to a row's next block, and else it is 0.
  int64_t block;
  int block_groups;  // the same, in steps along the tensor map's fourth axis
};

// Steps, in elements, through the scales that are applied to sums. One of their rows serves 2^shift
// stored rows of the weights, and a column serves 128 of K.
struct WeightScales {
  int expert, half, row, column;
  int shift;
  FloatType type;           // FP32, unless the weights are FP8
  int multiplier, divisor;  // the steps from one expert's to the next
};

// The scales of 4-bit weights in rows. They lie as `swizzled_scale` says.
struct GroupScales {
  int64_t expert;  // elements
  int columns;     // padded
};

struct Bias {
  int64_t expert, row;  // elements
  FloatType type;
};

// h = g * sigmoid(t * P(t * t)) * m, where g = min(gate, limit) and t = alpha * g. The polynomial P
// makes it SiLU, either GELU or ReLU. m is clamp(up, limit) + beta if gated, g if squared, else 1.
struct Activation {
  bool plain_swiglu;  // none of the constants matters
  bool squared;
  bool situ;  // then h = p0 * tanh(alpha * gate) * sigmoid(gate) * tanh(beta * up)
  float alpha, beta, limit;
  float p0, p1, p2, p3, p4;
  float gate_headroom;  // added to the gate's limit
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

// For a GEMM2 that starts before GEMM1 has ended: hopper/early_rows.cuh.
struct Overlap {
  int rows;       // whose results overwrite nothing that GEMM1 needs; 0 to wait for its end
  int capacity;   // of GEMM1's table
  int64_t table;  // a byte offset into the workspace
};

// For the direct kernels.
struct Slots {
  int tokens, local_experts;
  int64_t chosen;  // a byte offset into the workspace, where the first product leaves them
};

// All but the first two may be null.
struct Tensors {
  void* workspace;
  void* out;
  const void *weight_scales, *token_scales;  // if null, see `or_one`
  const void* bias;
  // The rest but the last have one value for each expert.
  const void* input_scales;              // static ones, of the tokens that this kernel quantizes
  const float *alphas, *betas, *limits;  // in place of the Activation's own
  const float *multipliers, *divisors;   // of the weight scales
  const float* units;                    // of the scaled sums, the bias, beta and limit
  const void* group_scales;
};

// What a direct kernel reads comes first, since each line of it is a cache miss.
struct Problem {
  int channels;  // of the output
  int depth;     // K
  int top_k;
  bool gated, up_first;
  bool scale_rows;      // by the routing weight: GEMM1's input, or GEMM2's output
  bool stream_weights;  // have L2 evict first those that only one block reads
  RowOrder rows;
  WeightStrides weight_strides;
  int64_t token_stride;  // bytes
  Slots slots;
  WeightScales weight_scales;
  Activation activation;
  FloatType input_scale_type;
  GroupScales group_scales;
  Bias bias;
  int table_capacity;
  int64_t token_offset, out_offset;       // bytes from `tokens` and `out`
  int64_t table, row_slots, row_weights;  // byte offsets into the workspace
  TokenScales token_scales;
  Requantize requantize;
  bool both_halves;  // a gated GEMM1 stores f(gate, up) and f(up, gate) in turn, eight of each
  Overlap overlap;

  __device__ int weight_rows() const { return channels << gated; }

  // The configuration rules out what it can.
  template <class C> __device__ RowOrder order() const {
    return {rows.half, rows.group, rows.channel, C::Format::SHUFFLES ? rows.shuffle : 0};
  }

  template <class C> __device__ int stored_row(int row) const {
    return order<C>().stored(row, C::GEMM1 && gated);
  }

  // For scales: in place of a weight row past the last, one that exists.
  template <class C> __device__ int scale_row(int row) const {
    return stored_row<C>(row < weight_rows() ? row : row & 7);
  }

  template <class C> __device__ unsigned weight_scale_index(int expert, int row) const {
    const WeightScales& s = weight_scales;
    const int half = C::GEMM1 ? row >> 3 & 1 : 0;
    return expert * s.expert + half * s.half + (scale_row<C>(row) >> s.shift) * s.row;
  }
};

__device__ inline bool has_factors(const Tensors& tensors) {
  return bool(tensors.multipliers) | bool(tensors.divisors) | bool(tensors.units);
}

// Whether FP8's weight scales need more than copying.
__device__ inline bool converts_scales(const Problem& problem, const Tensors& tensors) {
  return (problem.weight_scales.type != FloatType::f32) | !tensors.weight_scales |
         has_factors(tensors);
}

__device__ inline float unit_of(const Tensors& tensors, int expert) {
  return tensors.units ? tensors.units[expert] : 1.0f;
}

// What an expert's weight scales are multiplied by.
__device__ inline float factor_of(const Problem& problem, const Tensors& tensors, int expert) {
  const WeightScales& s = problem.weight_scales;
  if (!has_factors(tensors)) return 1.0f;
  const float multiplier = tensors.multipliers ? tensors.multipliers[expert * s.multiplier] : 1.0f;
  const float divisor = tensors.divisors ? tensors.divisors[expert * s.divisor] : 1.0f;
  return unit_of(tensors, expert) * multiplier * inverse(divisor);
}

template <class C>
__device__ float bias_of(const Problem& problem, const Tensors& tensors, int expert, int row) {
  const Bias& bias = problem.bias;
  const int64_t index = expert * bias.expert + problem.stored_row<C>(row) * bias.row;
  return load_float(tensors.bias, bias.type, index) * unit_of(tensors, expert);
}

// 0 if the scales are not static.
__device__ inline float input_scale_of(const Problem& problem, const Tensors& tensors, int expert) {
  return tensors.input_scales ? load_float(tensors.input_scales, problem.input_scale_type, expert)
                              : 0.0f;
}
