// Turns GEMM1's results into the FP8 rows that GEMM2 reads.
//
// A scale needs a token's largest value over 128 channels. Where one block computes them all, it
// quantizes them on their way out of shared memory. Otherwise each warpgroup stores its part in
// 16 bits and counts it, and whichever finishes the group reads it back.
#pragma once

#include "common/fp8.cuh"
#include "gemm/config.cuh"

template <class C> class Requantizer {
  using T = typename C::T;
  static_assert(C::FP8_TOKENS && C::WARPGROUPS <= 2);

 public:
  __device__ Requantizer(const Problem& problem, const Tensors& tensors, float fixed_scale,
                         int first_channel, int thread)
      : problem_(problem),
        workspace_(tensors.workspace),
        fixed_scale_(fixed_scale),
        group_(first_channel / FP8_GROUP),
        channel_(group_ * FP8_GROUP + thread % GROUP_LANES * 8),
        thread_(thread) {}

  // The whole warp calls this, each sixteen lanes with one row's group.
  __device__ void store(uint4 bits, int64_t row, bool live) const {
    live = live && channel_ < problem_.channels;
    const Fp8Chunk result = quantize_chunk(unpack_chunk<T>(live ? bits : uint4{}), fixed_scale_);
    if (!live) return;
    *at_offset<uint2>(workspace_, row * problem_.channels + channel_) = result.codes;
    if (thread_ % GROUP_LANES == 0)
      *per_group<float>(problem_.requantize.scales, row) = result.scale;
  }

  // The whole warp calls this, with eight rows' groups as an MMA leaves them: `pairs[c].x` holds
  // two channels of chunk c. It keeps the first `rows` of them. `staging` has room for eight rows.
  template <int PITCH>
  __device__ void store_fragments(const uint2* pairs, char* staging, unsigned first_row, int rows,
                                  bool shuffled) const {
    const unsigned lane = thread_ % 32;
    float2 values[GROUP_LANES];
    float largest[2] = {};
#pragma unroll
    for (int c = 0; c < GROUP_LANES; ++c) {
      values[c] = unpack_pair<T>(pairs[c].x);
      largest[0] = fmaxf(largest[0], fabsf(values[c].x));
      largest[1] = fmaxf(largest[1], fabsf(values[c].y));
    }
    const GroupQuantizer<4> group(fmaxf(largest[0], largest[1]), fixed_scale_);
#pragma unroll
    for (int c = 0; c < GROUP_LANES; c += 2) {
      const float2 a = values[c], b = values[c + 1];
      store_matrix<false>(shared_address(staging) + c * 8, PITCH, group.codes(a.x, a.y, b.x, b.y));
    }
    __syncwarp();
    const unsigned channel = group_ * FP8_GROUP + lane % 8 * 16;
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      const int row = pass * 4 + lane / 8;
      const uint4 w = *at_offset<uint4>(staging, row * PITCH + lane % 8 * 16);
      if (row >= rows || channel >= problem_.channels) continue;
      const uint64_t start = uint64_t{first_row + row} * unsigned(problem_.channels);
      // Each word has two places of the first chunk, and the same two of the second.
      const int low = shuffled ? 0x3120 : 0x5410, high = shuffled ? 0x7564 : 0x7632;
      const uint32_t early = __byte_perm(w.z, w.w, low), late = __byte_perm(w.x, w.y, high);
      *at_offset<uint4>(workspace_, start + channel) = {
          __byte_perm(w.x, w.y, low), shuffled ? late : early, shuffled ? early : late,
          __byte_perm(w.z, w.w, high)};
    }
    if (lane % 4 == 0 && int(lane / 4) < rows) {
      *per_group<float>(problem_.requantize.scales, first_row + lane / 4) = group.scale();
    }
  }

  // The whole warpgroup calls this, when it has stored `channels` more of these rows.
  __device__ void count(int channels, int first_row, int rows, int warpgroup) const {
    __threadfence();
    sync_warpgroup<C::WARPGROUPS>(warpgroup);
    bool last = false;
    if (thread_ == 0) {
      const int before =
          atomicAdd(per_group<int>(problem_.requantize.counters, first_row), channels);
      last = before + channels == min(FP8_GROUP, problem_.channels - group_ * FP8_GROUP);
      __threadfence();
    }
    // The shuffles show the compiler that a warp stays together, so that it keeps the K loop's
    // state in uniform registers.
    if (!__shfl_sync(ALL_LANES, any_in_warpgroup(warpgroup, last), 0)) return;
    const T* results = at_offset<T>(workspace_, problem_.out_offset) + channel_;
#pragma unroll 1
    for (int first = __shfl_sync(ALL_LANES, thread_ / 32 * 2, 0); first < rows;
         first += BATCH * SWEEP) {
      const int own = first + thread_ / GROUP_LANES % 2;
      uint4 bits[BATCH] = {};
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        const T* from = results + int64_t{first_row + own + b * SWEEP} * problem_.channels;
        if (own + b * SWEEP < rows && channel_ < problem_.channels) {
          bits[b] = __ldcg(reinterpret_cast<const uint4*>(from));
        }
      }
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        if (first + b * SWEEP < rows)
          store(bits[b], first_row + own + b * SWEEP, own + b * SWEEP < rows);
      }
    }
  }

  static constexpr int SWEEP = WARPGROUP / GROUP_LANES;  // rows that a warpgroup takes at once

 private:
  static constexpr int BATCH = C::TILE_TOKENS > 16 ? 4 : 2;

  template <class U> __device__ U* per_group(int64_t offset, int64_t row) const {
    return at_offset<U>(workspace_, offset) + int64_t{group_} * problem_.requantize.rows + row;
  }

  const Problem& problem_;
  void* workspace_;
  float fixed_scale_;
  int group_, channel_, thread_;
};
