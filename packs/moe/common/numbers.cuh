// Number types, and reading and writing them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

// The names that pack.toml uses.
using bf16 = __nv_bfloat16;
using f16 = __half;

template <class T> constexpr bool is_bf16 = std::is_same_v<T, bf16>;

// A small tensor's type is a run-time argument, which keeps the variants few.
// Only load_scale takes E8M0.
enum class FloatType : int { f32, bf16, f16, e8m0 };

__device__ inline float from_16_bits(uint16_t bits, FloatType type) {
  return type == FloatType::bf16 ? __uint_as_float(uint32_t{bits} << 16)
                                 : __half2float(__ushort_as_half(bits));
}

__device__ inline float from_e8m0(uint8_t byte) {
  return byte == 0xff ? NAN : __uint_as_float(byte ? byte << 23 : 1 << 22);
}

__device__ inline float load_float(const void* values, FloatType type, int64_t index) {
  if (type == FloatType::f32) return static_cast<const float*>(values)[index];
  return from_16_bits(static_cast<const uint16_t*>(values)[index], type);
}

__device__ inline float load_scale(const void* values, FloatType type, unsigned index) {
  return type == FloatType::e8m0 ? from_e8m0(static_cast<const uint8_t*>(values)[index])
                                 : load_float(values, type, index);
}

static __device__ const float ONE = 1.0f;

// Scales that are left out are FP32 ones, with strides and offsets of zero.
__device__ inline const void* or_one(const void* scales) { return scales ? scales : &ONE; }

__device__ inline int64_t load_id(const void* ids, int id_bytes, int index) {
  return id_bytes == 8 ? static_cast<const int64_t*>(ids)[index]
                       : static_cast<const int*>(ids)[index];
}

template <class T> __device__ inline uint32_t pack_pair(float low, float high) {
  uint32_t pair;
  if constexpr (is_bf16<T>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T> __device__ inline float2 unpack_pair(uint32_t pair) {
  if constexpr (is_bf16<T>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
}

// Eight channels, which are 16 bytes in a 16-bit type.
struct Chunk {
  float values[8];
};

template <class T> __device__ inline Chunk unpack_chunk(uint4 bits) {
  const float2 a = unpack_pair<T>(bits.x), b = unpack_pair<T>(bits.y);
  const float2 c = unpack_pair<T>(bits.z), d = unpack_pair<T>(bits.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

template <class T> __device__ inline uint4 pack_chunk(const Chunk& chunk) {
  const auto pair = [&](int p) {
    return pack_pair<T>(chunk.values[2 * p], chunk.values[2 * p + 1]);
  };
  return {pair(0), pair(1), pair(2), pair(3)};
}
