// One warp's step: a strip by TILE_K, times one token.
#pragma once

#include "common/fp8.cuh"
#include "formats/format.cuh"

namespace direct {

// A warp's own place in shared memory. Copies fill it with zeros past the end of K.
template <class C> class Stage {
  using T = typename C::T;
  using Format = typename C::Format;
  static constexpr bool FP8_WEIGHTS = Format::SCALING == Scaling::steps;
  static_assert(FP8_WEIGHTS ? C::TILE_K == FP8_GROUP : !C::FP8_TOKENS);

  static constexpr int TOKEN_AT = Format::bytes(STRIP, C::TILE_K);
  static constexpr int ROW_SCALES_AT = TOKEN_AT + C::TILE_K * sizeof(T);
  static constexpr int SHIFTS_AT = ROW_SCALES_AT + C::ROW_SCALES * STRIP * 4;

 public:
  static constexpr int BYTES = round_up(SHIFTS_AT + FP8_WEIGHTS * STRIP, ROW_BYTES);

  __device__ Stage(char* shared, const Problem& problem, const Tensors& tensors)
      : problem_(problem),
        scales_(or_one(tensors.weight_scales)),
        shared_(shared),
        lane_(threadIdx.x % 32) {}

  __device__ uint32_t weights() const { return at(0); }

  // From the scale of a strip's row 0 or 8 to that of this lane's row.
  __device__ static unsigned lane_scale(const Problem& problem) {
    const WeightScales& scales = problem.weight_scales;
    return scales.shift ? 0 : problem.stored_row<C>(threadIdx.x % 8) * scales.row;
  }

  // The first 16 lanes copy one each. cp.async takes no less than a word, so a smaller scale comes
  // with its neighbours, and with a note of where it lies among them.
  __device__ void copy_row_scale(unsigned index) const {
    if (!C::ROW_SCALES || lane_ >= STRIP) return;
    const int size = !narrow_scales() ? 4 : problem_.weight_scales.type == FloatType::e8m0 ? 1 : 2;
    const char* from = at_offset<char>(scales_, uint64_t{index} * size);
    const int within = narrow_scales() ? reinterpret_cast<uintptr_t>(from) % 4 : 0;
    copy_word(at(ROW_SCALES_AT + lane_ * 4), from - within);
    if (narrow_scales()) shared_[SHIFTS_AT + lane_] = within * 8;
  }

  // Through L1, since the block's other strips need the same values.
  __device__ void copy_token(const uint4* token, int depth) const {
    if (lane_ * 8 >= C::TILE_K) return;
    copy_chunk<true>(at(TOKEN_AT + lane_ * 16), token + lane_, int(lane_ * 8) < depth);
  }

  // The sums of rows `lane / 4` and `lane / 4 + 8`. The token fills all the MMA's eight columns.
  __device__ float2 multiply(float input_scale) const {
    const float gain = C::FP8_TOKENS ? quantize_token(input_scale) : Format::GAIN;
    float sums[2][4] = {};  // two, so that an MMA need not wait for the one before it
#pragma unroll
    for (int slab = 0; slab < C::SLABS; ++slab) {
      Fragment a[4];
      Format::template decode<C>(a, problem_, weights(), 0, slab);
#pragma unroll
      for (int k = 0; k < 4; k += 2) {
        uint32_t b[4];
        if constexpr (IN_RUNS<C>) {
          read_words<4>(b, at(TOKEN_AT + slab * ROW_BYTES + lane_ % 4 * 32 + k * 8));
        } else {
          load_matrices(b, at(TOKEN_AT + slab * ROW_BYTES + k * 32 + lane_ / 8 * 16));
        }
        mma<T, C::FP8_TOKENS>(sums[0], a[k], b[0], b[1]);
        mma<T, C::FP8_TOKENS>(sums[1], a[k + 1], b[2], b[3]);
      }
    }
    const float2 scales = row_scales();
    return {(sums[0][0] + sums[1][0]) * (scales.x * gain),
            (sums[0][2] + sums[1][2]) * (scales.y * gain)};
  }

 private:
  __device__ uint32_t at(int offset) const { return shared_address(shared_) + offset; }

  __device__ bool narrow_scales() const {
    return FP8_WEIGHTS && problem_.weight_scales.type != FloatType::f32;
  }

  __device__ float2 row_scales() const {
    if (!C::ROW_SCALES) return {1.0f, 1.0f};
    const float* words = at_offset<float>(shared_, ROW_SCALES_AT) + lane_ / 4;
    const float2 scales{words[0], words[8]};
    if (!narrow_scales()) return scales;
    const auto widened = [&](float word, int row) {
      const uint32_t bits = __float_as_uint(word) >> shared_[SHIFTS_AT + lane_ / 4 + row];
      const FloatType type = problem_.weight_scales.type;
      return type == FloatType::e8m0 ? from_e8m0(bits) : from_16_bits(bits, type);
    };
    return {widened(scales.x, 0), widened(scales.y, 8)};
  }

  // In place. Returns the scale.
  __device__ float quantize_token(float input_scale) const {
    const uint2 bits = at_offset<uint2>(shared_, TOKEN_AT)[lane_];
    const float2 a = unpack_pair<T>(bits.x), b = unpack_pair<T>(bits.y);
    const float largest = fmaxf(fmaxf(fabsf(a.x), fabsf(a.y)), fmaxf(fabsf(b.x), fabsf(b.y)));
    const GroupQuantizer<32> group(largest, input_scale);
    __syncwarp();
    at_offset<uint32_t>(shared_, TOKEN_AT)[lane_] = group.codes(a.x, a.y, b.x, b.y);
    __syncwarp();
    return group.scale();
  }

  const Problem& problem_;
  const void* scales_;
  char* shared_;
  unsigned lane_;
};

}  // namespace direct
