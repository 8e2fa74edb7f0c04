// The K loop for 16-bit tokens, and weights that need no more scaling once they are decoded.
#pragma once

#include "portable/loader.cuh"

namespace portable {

// A warp's fragments for one batch of MMAs: 16 of K, and all or part of its N tokens.
template <class C, int N> struct Operands {
  using S = Share<C>;
  // Decoded weights are held a slab at a time, which leaves fewer registers for the tokens.
  static constexpr int PARTS = N <= 80 ? 1 : C::Format::DECODED ? N / 32 : 2, WIDTH = N / PARTS;
  static_assert(WIDTH % 8 == 0 && WIDTH * PARTS == N);
  static constexpr int BATCHES = C::SLABS * 4 * PARTS;  // in a stage

  Fragment weights[S::M_BLOCKS], tokens[ceil_div(WIDTH, 16)];

  // The batches of a stage are loaded in order, and `decoded` carries a slab from one to the next.
  __device__ void load(Fragment (&decoded)[S::M_BLOCKS][4], const Problem& problem, uint32_t stage,
                       int batch) {
    const int slab = batch / PARTS / 4, k = batch / PARTS % 4, part = batch % PARTS;
#pragma unroll
    for (int i = 0; i < S::M_BLOCKS; ++i) {
      const int block = S::first_block() + i;
      if constexpr (C::Format::DECODED) {
        if (!k && !part) C::Format::template decode<C>(decoded[i], problem, stage, block, slab);
      } else {
        if (!part) C::Format::template read<C>(decoded[i][k], stage, block, slab, k);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) weights[i][j] = decoded[i][k][j];
    }
    const int lane = threadIdx.x % 32;
    const uint32_t own = stage + C::STAGE_WEIGHTS + slab * C::TOKEN_SLAB +
                         (S::first_token(N) + part * WIDTH) * ROW_BYTES +
                         swizzled(lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2);
#pragma unroll
    for (int n = 0; n < WIDTH; n += 16) {
      Fragment& b = tokens[n / 16];
      if (n + 8 < WIDTH) {
        load_matrices(b, own + n * ROW_BYTES);
      } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                     : "=r"(b[0]), "=r"(b[1]) : "r"(own + n * ROW_BYTES) : "memory");
      }
    }
  }

  __device__ void add_to(Accumulators<S>& acc, int batch) const {
#pragma unroll
    for (int v = 0; v < WIDTH / 8 * S::M_BLOCKS; ++v) {
      const int i = v % S::M_BLOCKS, j = v / S::M_BLOCKS;
      const uint32_t* b = tokens[j / 2] + j % 2 * 2;
      mma<typename C::T>(acc[i][batch % PARTS * WIDTH / 8 + j], weights[i], b[0], b[1]);
    }
  }
};

// Each batch is loaded while the one before is multiplied. So a stage's last batch waits in
// registers, and keeps the tensor cores busy after the barrier.
template <class C, int N>
__device__ void multiply(Accumulators<Share<C>>& acc, Ring<C>& ring, Loader<C>& loader,
                         const Problem& problem, int steps) {
  constexpr int BATCHES = Operands<C, N>::BATCHES;
  // With two stages the copies have only this step to land in, so they start at once.
  constexpr int TOKENS_AT = C::STAGES > 2 ? BATCHES / 4 : 0;
  Operands<C, N> held = {};
#pragma unroll 1
  do {
    ring.advance();
    Fragment decoded[Share<C>::M_BLOCKS][4];
#pragma unroll
    for (int batch = 0; batch < BATCHES; ++batch) {
      Operands<C, N> next;
      next.load(decoded, problem, ring.full(), batch);
      if (batch == 0) loader.copy_weights(ring.spent());
      if (batch == TOKENS_AT) loader.copy_tokens(ring.spent());
      held.add_to(acc, batch + BATCHES - 1);
      held = next;
    }
  } while (--steps);
  held.add_to(acc, BATCHES - 1);
}

}  // namespace portable
