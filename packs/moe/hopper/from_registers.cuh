// Multiplies a tile whose weights the format decodes in registers.
#pragma once

#include "hopper/pipeline.cuh"
#include "hopper/wgmma.cuh"

namespace hopper {

// Calls `body<0>()` to `body<COUNT - 1>()`. As a loop, it would not always be unrolled.
template <int COUNT, class Body> __device__ __forceinline__ void unrolled(Body body) {
  if constexpr (COUNT > 1) unrolled<COUNT - 1>(body);
  body.template operator()<COUNT - 1>();
}

// Each 64 rows of a slab are decoded while the wgmmas of those before them run. A warp is held at
// each of those until its registers have been taken. So where the format allows, the codes are read
// one turn early, and ptxas puts their decoding between the wgmmas and not after them.
template <class C, int N>
__device__ void multiply_from_registers(Accumulators<C>& acc, Ring<C>& ring, const Problem& problem,
                                        int m) {
  static_assert(C::TRANSPOSED, "only wgmma's A operand can come from registers");
  using Format = typename C::Format;
  constexpr bool EARLY = requires { typename Format::Fetched; };
  constexpr int TURNS = C::SLABS * C::M_BLOCKS;
  const int k_steps = C::k_steps(problem);
  const auto fetch = [&](int turn) {
    const int block = m / 64 + turn % C::M_BLOCKS, slab = turn / C::M_BLOCKS;
    if constexpr (EARLY) return Format::template fetch<C>(ring.weights(), block, slab);
    else return 0;
  };
  int step = 0;
#pragma unroll 1
  do {
    ring.wait_until_full();
    auto next = fetch(0);
    ring.show_to_wgmma();
    const uint64_t b = operand_at(ring.tokens());
    unrolled<TURNS>([&]<int TURN>() {
      constexpr int SLAB = TURN / C::M_BLOCKS, BLOCK = TURN % C::M_BLOCKS;
      Fragment a[4];
      if constexpr (EARLY) {
        const auto fetched = next;
        if constexpr (TURN + 1 < TURNS) next = fetch(TURN + 1);
        Format::decode(a, fetched);
      } else {
        Format::template decode<C>(a, problem, ring.weights(), m / 64 + BLOCK, SLAB);
      }
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        asm volatile("" : "+r"(a[k][0]), "+r"(a[k][1]), "+r"(a[k][2]), "+r"(a[k][3]));
      }
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        Wgmma<N>::template run<typename C::T>(
            acc[BLOCK], a[k], b + SLAB * C::TOKEN_SLAB / 16 + k * 2, SLAB + k > 0 ? 1 : step);
      }
      wgmma_commit();
      if constexpr (TURN + 1 < TURNS) wgmma_wait<1>();
    });
    wgmma_wait<0>();
    ring.release();
    ring.advance();
  } while (++step < k_steps);
  pin<C, N>(acc);
}

}  // namespace hopper
