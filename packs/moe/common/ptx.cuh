// Instructions that every supported GPU has, or can do without.
#pragma once

#include <cstdint>

constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr int WARPGROUP = 128;

// Programmatic dependent launch. A kernel may start while the one before it runs, so it must not
// touch what that one reads or writes until it has waited.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Asynchronous copies to shared memory. A chunk is 16 bytes. Unless `inside`, it is zeros and
// nothing is read.
template <bool THROUGH_L1 = false>
__device__ void copy_chunk(uint32_t to, const void* from, bool inside) {
#define COPY_CHUNK(CACHE)                                                               \
  asm volatile("cp.async" CACHE ".shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), \
               "r"(inside ? 16 : 0) : "memory")
  if constexpr (THROUGH_L1) {
    COPY_CHUNK(".ca");
  } else {
    COPY_CHUNK(".cg");
  }
#undef COPY_CHUNK
}

template <int BYTES = 4> __device__ void copy_word(uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(BYTES)
               : "memory");
}

// Volatile, so that they stay ahead of need: beside wgmma, each read of shared memory waits long.
template <int COUNT> __device__ void read_words(uint32_t* words, uint32_t address) {
  if constexpr (COUNT == 4) {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address));
  } else if constexpr (COUNT == 2) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(address));
  } else {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(words[0]) : "r"(address));
  }
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> __device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A barrier number in a register reserves all 16 for the block, so two warpgroups do without.
template <int WARPGROUPS> __device__ void sync_warpgroup(int warpgroup) {
  if constexpr (WARPGROUPS > 2) {
    asm volatile("bar.sync %0, %1;" ::"r"(warpgroup + 1), "n"(WARPGROUP) : "memory");
    return;
  }
  asm volatile("{ .reg .pred one; setp.eq.u32 one, %0, 1;"
               "  @!one bar.sync 1, %1; @one bar.sync 2, %1; }" ::"r"(warpgroup), "n"(WARPGROUP)
               : "memory");
}

__device__ inline bool any_in_warpgroup(int warpgroup, bool own) {
  uint32_t any = own;
  asm volatile("{ .reg .pred one, own, any; setp.eq.u32 one, %1, 1; setp.ne.u32 own, %0, 0;"
               "  @!one bar.red.or.pred any, 1, %2, own; @one bar.red.or.pred any, 2, %2, own;"
               "  selp.u32 %0, 1, 0, any; }"
               : "+r"(any)
               : "r"(warpgroup), "n"(WARPGROUP)
               : "memory");
  return any;
}

__device__ inline void sync_both_warpgroups() {
  asm volatile("bar.sync 3, %0;" ::"n"(2 * WARPGROUP) : "memory");
}

// Stores a warp's 8x8 matrix of 16-bit values, which is in the layout of an accumulator.
template <bool TRANSPOSE>
__device__ inline void store_matrix(uint32_t address, int pitch, uint32_t pair) {
  const int lane = threadIdx.x % 32;
#if __CUDA_ARCH__ >= 900
  address += lane % 8 * pitch;
  if constexpr (TRANSPOSE) {
    asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(address),
                 "r"(pair)
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x1.shared.b16 [%0], {%1};" ::"r"(address), "r"(pair)
                 : "memory");
  }
#else
  if constexpr (TRANSPOSE) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  }
  address += lane / 4 * pitch + lane % 4 * 4;
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(pair) : "memory");
#endif
}

// Keeps a value in a register, where the compiler would work it out again at each use.
__device__ inline unsigned kept(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ inline float warp_sum(float value) {
#pragma unroll
  for (int step = 16; step; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

// Unlike fminf and fmaxf, these keep a NaN.
__device__ inline float at_most(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

__device__ inline float at_least(float value, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

// Of a finite value, correctly rounded or nearly. Division has a branch, which would keep a lane's
// values from being worked on together.
__device__ inline float inverse(float value) {
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(value));
  return fmaf(guess, fmaf(-value, guess, 1.0f), guess);
}

// 1 / (1 + e^-x), to about two units in the last place.
__device__ inline float quick_sigmoid(float x) {
  float power, sigmoid;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.4426950408889634f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1.0f + power));
  return sigmoid;
}

template <class T> __device__ inline T* at_offset(void* base, int64_t bytes) {
  return reinterpret_cast<T*>(static_cast<char*>(base) + bytes);
}

template <class T> __device__ inline const T* at_offset(const void* base, int64_t bytes) {
  return reinterpret_cast<const T*>(static_cast<const char*>(base) + bytes);
}
