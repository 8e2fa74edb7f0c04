// Turns 16-bit rows into what W4A8's GEMMs read: E4M3, with one scale for a whole row.
//
// Within each 16 channels, the first eight take the even places and the rest the odd ones. That is
// the order in which a thread finds its weights in a unit (formats/layouts/units.cuh).
#include <cuda_fp8.h>

#include "common/fp8.cuh"
#include "common/index_math.h"

constexpr int THREADS = 256;
// A thread holds this many chunks of 8 channels. So W4A8's GEMMs require rows of at most 16384.
constexpr int HELD = 8;

struct Quantizing {
  int channels;
  struct {
    int64_t offset, stride;  // bytes
  } given;
  // Byte offsets into the workspace. The codes take the first half of a row of 16-bit numbers,
  // which may be the one that they are made from.
  struct {
    int64_t codes, scales;
  } made;
  struct {
    int count;        // of the rows, or of the table's entries
    int tile_tokens;  // of the table, which then says where the rows are; or 0
    int64_t table;
  } which;
};

// The threads that share a row: a power of two of them.
class Team {
 public:
  __device__ explicit Team(int channels)
      : shift_(32 - __clz(max(ceil_div(channels, 8 * HELD), 8) - 1)) {}

  __device__ int size() const { return 1 << shift_; }
  __device__ int in_block() const { return THREADS >> shift_; }
  __device__ int index() const { return threadIdx.x >> shift_; }
  __device__ int member() const { return threadIdx.x & (size() - 1); }

  // The whole block calls this. Nobody returns until all of the team have called.
  __device__ uint32_t largest(uint32_t own) const {
    __shared__ uint32_t of_warps[THREADS / 32];
    for (int lanes = min(size(), 32) / 2; lanes; lanes /= 2) {
      own = max(own, __shfl_xor_sync(ALL_LANES, own, lanes));
    }
    if (size() <= 32) return own;
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
    __syncthreads();
    const int warps = size() / 32;
    return __reduce_max_sync(ALL_LANES, of_warps[index() * warps + (threadIdx.x & (warps - 1))]);
  }

 private:
  int shift_;
};

// The whole block calls this, each team with a row.
template <class T>
__device__ void quantize_row(const void* rows, void* workspace, const Quantizing& shape,
                             const Team& team, int64_t row, bool live) {
  const uint4* from = at_offset<uint4>(rows, shape.given.offset + row * shape.given.stride);
  uint2* to = at_offset<uint2>(workspace, shape.made.codes + row * shape.channels * sizeof(T));
  const int chunks = live ? shape.channels / 8 : 0;
  uint4 held[HELD];
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    const int chunk = team.member() + i * team.size();
    held[i] = chunk < chunks ? __ldcg(from + chunk) : uint4{};
  }
  uint32_t sizes = 0;  // without their signs, floats are in the order of their bits
#pragma unroll
  for (const uint4& bits : held) {
    for (uint32_t pair : {bits.x, bits.y, bits.z, bits.w}) {
      sizes = __vmaxu2(sizes, pair & 0x7fff7fff);
    }
  }
  const uint32_t largest = team.largest(max(sizes >> 16, sizes & 0xffff));
  const float scale = GroupQuantizer<1>(unpack_pair<T>(largest).x, 0).scale();
  const float over = inverse(scale);
  const auto codes = [&](uint32_t first, uint32_t second) {
    const float2 a = unpack_pair<T>(first), b = unpack_pair<T>(second);
    return __nv_fp8x4_e4m3(float4{a.x * over, a.y * over, b.x * over, b.y * over}).__x;
  };
  if (live && team.member() == 0) at_offset<float>(workspace, shape.made.scales)[row] = scale;
#pragma unroll
  for (int i = 0; i < HELD; ++i) {
    if (i * team.size() * 8 >= shape.channels) break;
    const uint32_t low = codes(held[i].x, held[i].y), high = codes(held[i].z, held[i].w);
    const bool odd = threadIdx.x % 2;
    const uint32_t other = __shfl_xor_sync(ALL_LANES, odd ? low : high, 1);
    const uint32_t first = odd ? other : low, second = odd ? high : other;
    if (const int chunk = team.member() + i * team.size(); chunk < chunks) {
      to[chunk] = {__byte_perm(first, second, 0x5140), __byte_perm(first, second, 0x7362)};
    }
  }
}

// It starts with the last rows. GEMM1 has left those in L2, and GEMM2 begins with the first.
template <class T, int BLOCKS_PER_SM>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    quantize_rows(const void* rows, void* workspace,
                  const __grid_constant__ Quantizing quantizing) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int4* table = at_offset<int4>(workspace, quantizing.which.table);
  const int tile_tokens = quantizing.which.tile_tokens, count = quantizing.which.count;
  int tiles = !tile_tokens;  // with no table, all the rows are one tile
  for (int entry = threadIdx.x; tile_tokens && entry - int(threadIdx.x) < count; entry += THREADS) {
    tiles += __syncthreads_count(entry < count && __ldcg(table + entry).z);
  }
  const Team team(quantizing.channels);
  const int turns = ceil_div(tile_tokens ? tile_tokens : count, team.in_block());
  for (int work = tiles * turns - 1 - blockIdx.x; work >= 0; work -= gridDim.x) {
    const int4 words = tile_tokens ? __ldcg(table + work / turns) : int4{0, 0, count, 0};
    const Band band{words.x, words.y, words.z, words.w};
    const int before = (work / turns - band.first_tile) * tile_tokens;
    const int end = tile_tokens ? min(band.rows, before + tile_tokens) : count;
    const int first = before + work % turns * team.in_block(), own = first + team.index();
    if (first >= end) continue;
    quantize_row<T>(rows, workspace, quantizing, team, band.first_row + own, own < end);
  }
}
