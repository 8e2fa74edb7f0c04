// Multiplies many FP8 tokens, on the M side, by a tile of FP8 weights. A thread then has only two
// tokens and four blocks of weights, so scaling costs one instruction for each value.
//
// A warpgroup takes nearly as long over its own wgmmas and scaling as the tensor cores do over
// both's. So all else lies beside its wgmmas, which includes the wait for the next stage.
#pragma once

#include "hopper/fp8_scales.cuh"
#include "hopper/wgmma.cuh"

namespace hopper {

using Part = float[16][4];  // the sums of one step, for half of a tile's weight rows

// Takes steps along K, on HALVES halves of the weight rows from the `first`.
template <class C, int HALVES> class Steps {
  static_assert(C::M_BLOCKS == 1 && C::SLABS == 1 && C::TILE_N == BLOCK_SCALES / 2 * 128);

 public:
  __device__ Steps(const Problem& problem, int m, int first)
      : blocks_(problem.weight_scales.column), m_(m), first_(first) {
    const int lane = threadIdx.x % 32, token = m + threadIdx.x % WARPGROUP / 32 * 16 + lane / 4;
    // A token's four lanes each keep the scale of one step. The shuffle keeps ptxas from working
    // the place out again between the wgmmas, from a special register that is slow to read.
    place_ = __shfl_sync(ALL_LANES, C::WEIGHT_ROWS + token * STEPS + lane % STEPS, lane);
  }

  __device__ void open_stage(const Ring<C>& ring, int step) {
    ring.open();
    __syncwarp();
    read_words<2 * HALVES>(of_block_, ring.scales(0) + first_ * 2 * sizeof(float));
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float fresh = read_scale(ring.scales(0), place_ + 8 * h * STEPS);
      held_[h] = step % STEPS ? held_[h] : fresh;
    }
  }

  // Starts the first half, and works out the scales of all meanwhile.
  __device__ void start_step(Part& part, const Ring<C>& ring, int step) {
    tokens_ = operand_at(ring.tokens() + m_ * ROW_BYTES);
    weights_ = operand_at(ring.weights() + first_ * HALF_BYTES);
    const float of_token[] = {token_scale(0, step), token_scale(1, step)};
    start(part, 0);
#pragma unroll
    for (int v = 0; v < 4 * HALVES; ++v) {
      float& scale = scales_[v / 4][v / 2 % 2][v % 2];
      scale = of_token[v / 2 % 2] * block_scale(v / 4, v % 2);
      asm volatile("" : "+f"(scale));
    }
  }

  __device__ void start(Part& part, int half) const {
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      Wgmma<128>::run_fp8(part, tokens_ + k * 2, weights_ + half * HALF_BYTES / 16 + k * 2, k);
    }
    wgmma_commit();
  }

  __device__ void finish(Accumulators<C>& acc, Part& part, int half) const {
#pragma unroll
    for (int v = 0; v < 64; ++v) {
      const int j = v / 4, r = v % 4;
      promote(acc[0][half * 16 + j][r], part[j][r], scales_[half][r / 2][j % 2]);
    }
  }

 private:
  static constexpr int STEPS = SCALE_STEPS<C>, HALF_BYTES = C::WEIGHT_SLAB / 2;

  __device__ float token_scale(int h, int step) const {
    return STEPS == 1 ? held_[h] : __shfl_sync(ALL_LANES, held_[h], step, STEPS);
  }

  __device__ float block_scale(int half, int up) const {
    return blocks_ ? __uint_as_float(of_block_[2 * half + up]) : 1.0f;
  }

  bool blocks_;
  int m_, first_, place_;
  uint64_t tokens_, weights_;
  float held_[2] = {}, scales_[HALVES][2][2];
  uint32_t of_block_[2 * HALVES];
};

// Both K loops leave the last stage open. Unless the weights have blocks, it has their scales.
template <class C>
__device__ void end_tile(Accumulators<C>& acc, Ring<C>& ring, const Problem& problem) {
  if (!problem.weight_scales.column) {
#pragma unroll
    for (int j = 0; j < C::TILE_N / 8; ++j) {
      float of_row[2];
      read_scale_pair(of_row, ring.scales(0), 8 * j + threadIdx.x % 4 * 2);
#pragma unroll
      for (int r = 0; r < 4; ++r) acc[0][j][r] *= of_row[r % 2];
    }
  }
  __syncwarp();
  ring.release();
  ring.advance();
}

template <class C>
__device__ void multiply_own_tokens(Accumulators<C>& acc, Ring<C>& ring, const Problem& problem,
                                    int m) {
  const int k_steps = C::k_steps(problem);
  Part part;
  Steps<C, 2> steps(problem, m, 0);
  int step = 0;
  steps.open_stage(ring, step);
#pragma unroll 1
  do {
    steps.start_step(part, ring, step);
    wgmma_wait<0>();
    steps.finish(acc, part, 0);
    steps.start(part, 1);
    const Ring<C> spent = ring;
    const bool more = ++step < k_steps;
    if (more) ring.advance();
    steps.open_stage(ring, step);  // or the last one again, which costs less than a branch
    wgmma_wait<0>();
    if (more) spent.release();
    steps.finish(acc, part, 1);
  } while (step < k_steps);
}

// If only the first warpgroup has tokens, the second multiplies them by half of the weights. Its
// sums go to the first through the last stage, whose weights are spent.
template <class C>
__device__ void multiply_shared_tokens(Accumulators<C>& acc, Ring<C>& ring, const Problem& problem,
                                       int warpgroup) {
  static_assert(C::WARPGROUPS == 2 && sizeof(Part) * WARPGROUP <= C::STAGE_WEIGHTS);
  const int k_steps = C::k_steps(problem);
  Part part;
  Steps<C, 1> steps(problem, 0, warpgroup);
  int step = 0;
#pragma unroll 1
  do {
    steps.open_stage(ring, step);
    steps.start_step(part, ring, step);
    wgmma_wait<0>();
    if (++step < k_steps) ring.release(), ring.advance();
    steps.finish(acc, part, 0);
  } while (step < k_steps);

  const uint32_t own = ring.weights() + threadIdx.x % WARPGROUP * 16;
  sync_both_warpgroups();
  if (warpgroup) {
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const float* sums = acc[0][j];
      asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(own + j * WARPGROUP * 16),
                   "f"(sums[0]), "f"(sums[1]), "f"(sums[2]), "f"(sums[3]) : "memory");
    }
    fence_async_proxy();  // TMA writes there next
  }
  sync_both_warpgroups();
#pragma unroll
  for (int j = 0; j < 16; ++j) {
    uint32_t words[4];
    read_words<4>(words, own + j * WARPGROUP * 16);
#pragma unroll
    for (int r = 0; r < 4; ++r) acc[0][16 + j][r] = __uint_as_float(words[r]);
  }
}

template <class C>
__device__ void multiply_fp8(Accumulators<C>& acc, Ring<C>& ring, const Problem& problem,
                             int tokens, int warpgroup) {
  for_values<C>([&](int i, int j, int r) { acc[i][j][r] = 0; });
  if (tokens > C::GROUP_M) {
    multiply_own_tokens<C>(acc, ring, problem, warpgroup * C::GROUP_M);
  } else {
    multiply_shared_tokens<C>(acc, ring, problem, warpgroup);
  }
  end_tile<C>(acc, ring, problem);
}

}  // namespace hopper
