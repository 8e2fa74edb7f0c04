// Converts the hidden states to what GEMM1 reads, in the blocks that the sort does not need. So it
// runs beside the routing, and costs no launch.
#pragma once

#include <cuda_fp8.h>

#include "common/fp8.cuh"
#include "routing/sort.cuh"

enum class Encoding : int { bf16, f16, fp8, mxfp8, nvfp4 };

struct InputTensors {
  const void* data;
  const void* scales;         // fp32, E8M0 or E4M3, as the encoding has them; or null for 1
  const float* global_scale;  // NVFP4's, or null for 1
  const void* input_scales;   // per expert, for a result in FP8 with a static scale
};

struct Input {
  Encoding source, target;  // the target is one of the first three
  int hidden;               // 0 if there is nothing to convert
  int swizzled_columns;     // the scales' padded width, if they lie as `swizzled_scale` says
  int64_t row_bytes, scale_row_stride, scale_column_stride;
  int64_t converted, converted_scales;  // byte offsets into the workspace
  int64_t counters, counter_count;      // for GEMM1, which needs them to start at zero
  FloatType input_scale_type;
};

class InputConverter {
 public:
  __device__ InputConverter(const Input& input, const InputTensors& tensors, const Sort& sort)
      : input_(input),
        tensors_(tensors),
        fixed_scale_(
            largest_scale(tensors.input_scales, input.input_scale_type, sort.local_experts)) {}

  __device__ void run(const Sort& sort, void* workspace) const {
    const unsigned thread = (blockIdx.x - sort.chunks) * SORT_THREADS + threadIdx.x;
    const unsigned threads = (gridDim.x - sort.chunks) * SORT_THREADS;
    // With the usual encodings known to the compiler, the loop keeps up with memory.
    if (input_.source == Encoding::bf16 && input_.target == Encoding::fp8) {
      convert(Encoding::bf16, Encoding::fp8, sort.tokens, workspace, thread, threads);
    } else if (input_.hidden) {
      convert(input_.source, input_.target, sort.tokens, workspace, thread, threads);
    }
    for (int64_t i = thread; i < input_.counter_count; i += threads) {
      at_offset<int>(workspace, input_.counters)[i] = 0;
    }
  }

 protected:
  static constexpr int BATCH = 4;  // loads in flight per thread

  // Each half of a warp takes 128 channels of a token at a time.
  __device__ __forceinline__ void convert(Encoding from, Encoding to, int tokens, void* workspace,
                                          unsigned thread, unsigned threads) const {
    const unsigned groups = ceil_div(input_.hidden, FP8_GROUP), items = tokens * groups;
    const unsigned step = threads / GROUP_LANES, own = thread / GROUP_LANES % 2;
    for (unsigned first = thread / 32 * 2; first < items; first += BATCH * step) {
      const auto for_batch = [&](auto body) {
#pragma unroll
        for (int b = 0; b < BATCH; ++b) {
          const unsigned item = first + b * step + own;
          const unsigned channel = item % groups * FP8_GROUP + thread % GROUP_LANES * 8;
          body(b, item, item / groups, channel, item < items && channel < input_.hidden);
        }
      };
      uint4 raw[BATCH] = {};
      float scales[BATCH] = {};
      for_batch([&](int b, unsigned, unsigned token, unsigned channel, bool live) {
        if (live) raw[b] = load(from, token, channel), scales[b] = scale_of(from, token, channel);
      });
      for_batch([&](int b, unsigned item, uint64_t token, unsigned channel, bool live) {
        const uint64_t element = token * unsigned(input_.hidden) + channel;
        store(to, workspace, decode(from, raw[b], scales[b]), item, element, live);
      });
    }
  }

  __device__ uint4 load(Encoding from, int64_t token, unsigned channel) const {
    const char* row = static_cast<const char*>(tensors_.data) + token * input_.row_bytes;
    if (from <= Encoding::f16) return *reinterpret_cast<const uint4*>(row + channel * 2);
    if (from == Encoding::nvfp4)
      return {*reinterpret_cast<const uint32_t*>(row + channel / 2)};
    const uint2 bytes = *reinterpret_cast<const uint2*>(row + channel);
    return {bytes.x, bytes.y};
  }

  __device__ float scale_of(Encoding from, int64_t token, int channel) const {
    if (from <= Encoding::f16 || !tensors_.scales) return 1.0f;
    const bool fp8 = from == Encoding::fp8, mx = from == Encoding::mxfp8;
    const int column = channel >> (fp8 ? 7 : mx ? 5 : 4);
    const int64_t index =
        input_.swizzled_columns
            ? swizzled_scale(token, column, input_.swizzled_columns)
            : token * input_.scale_row_stride + column * input_.scale_column_stride;
    if (fp8) return static_cast<const float*>(tensors_.scales)[index];
    const uint8_t byte = static_cast<const uint8_t*>(tensors_.scales)[index];
    if (mx) return from_e8m0(byte);
    return from_e4m3(byte).x * (tensors_.global_scale ? *tensors_.global_scale : 1.0f);
  }

  __device__ static float2 from_e4m3(uint16_t pair) {
    return __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
  }

  __device__ Chunk decode(Encoding from, uint4 raw, float scale) const {
    if (from == Encoding::bf16) return unpack_chunk<bf16>(raw);
    if (from == Encoding::f16) return unpack_chunk<f16>(raw);
    Chunk chunk;
#pragma unroll
    for (int p = 0; p < 4; ++p) {
      // An E2M1 code in the low bits of E4M3's exponent has its own value, over 64.
      const uint32_t nibbles = raw.x >> 8 * p, spread = nibbles & 0xf | nibbles << 4 & 0xf00;
      const uint32_t widened = spread << 2 & 0x1c1c | spread << 4 & 0x8080;
      const bool fp4 = from == Encoding::nvfp4;
      const float2 pair = from_e4m3(fp4 ? widened : (p < 2 ? raw.x : raw.y) >> p % 2 * 16);
      chunk.values[2 * p] = pair.x * (fp4 ? 64 : 1) * scale;
      chunk.values[2 * p + 1] = pair.y * (fp4 ? 64 : 1) * scale;
    }
    return chunk;
  }

  __device__ void store(Encoding to, void* workspace, const Chunk& chunk, unsigned item,
                        int64_t element, bool live) const {
    if (to != Encoding::fp8) {
      const uint4 bits =
          to == Encoding::bf16 ? pack_chunk<bf16>(chunk) : pack_chunk<f16>(chunk);
      if (live) *at_offset<uint4>(workspace, input_.converted + element * 2) = bits;
      return;
    }
    const Fp8Chunk result = quantize_chunk(chunk, fixed_scale_);
    if (!live) return;
    *at_offset<uint2>(workspace, input_.converted + element) = result.codes;
    if (threadIdx.x % GROUP_LANES == 0) {
      at_offset<float>(workspace, input_.converted_scales)[item] = result.scale;
    }
  }

  const Input& input_;
  const InputTensors& tensors_;
  float fixed_scale_;
};
