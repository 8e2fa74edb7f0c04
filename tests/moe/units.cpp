// Runs the kernels' own copiers and decoders of units on the CPU, one thread after another.
//
// Arguments: the format's type, n and k. It reads two prepared experts, and writes the second as
// floats, padded to PAD rows and columns: first as tiles decode it, and then as strips do. With a
// fourth argument, INT4 then follows as W4A8 decodes it.
// The command line includes the formats, and lists them in FORMATS.
#include <cstdio>
#include <iostream>
#include <iterator>
#include <string>

constexpr int PAD = 256;

template <int ROWS, int K> struct Shape {
  static constexpr int WEIGHT_ROWS = ROWS, TILE_K = K, SLABS = K / 64;
};

template <class F, class C> void load(const Problem& problem, int row, int k) {
  const char* weights = global_memory.data();
  if constexpr (C::WEIGHT_ROWS == STRIP) {
    using Copier = typename F::template StripCopier<C>;
    const unsigned expert = chunks(problem.weight_strides.expert);
    const unsigned start = expert + Copier::start(problem, row / STRIP, k / C::TILE_K);
    Copier(problem, {}).copy(0, weights, {start, problem.depth - k, row / STRIP});
  } else {
    const Tile tile{.channel_tile = row / C::WEIGHT_ROWS};
    typename F::template TileCopier<C, WARPGROUP>(weights + problem.weight_strides.expert, problem,
                                                  tile)
        .copy(0, k / C::TILE_K);
  }
}

template <class F, class C> void write_decoded(const Problem& problem) {
  constexpr unsigned THREADS = C::WEIGHT_ROWS == STRIP ? 32 : WARPGROUP;
  const int width = round_up(problem.depth, PAD);
  std::vector<float> out(round_up(problem.rows, PAD) * width);
  for (int top = 0; top < problem.rows; top += C::WEIGHT_ROWS) {
    for (int left = 0; left < problem.depth; left += C::TILE_K) {
      shared_memory.assign(F::bytes(C::WEIGHT_ROWS, C::TILE_K), -1);
      for (threadIdx.x = 0; threadIdx.x < THREADS; ++threadIdx.x) load<F, C>(problem, top, left);
      for (int v = 0; v < ceil_div(C::WEIGHT_ROWS, 64) * C::SLABS * THREADS; ++v) {
        const int thread = threadIdx.x = v % THREADS;
        const int slab = v / THREADS % C::SLABS, block = v / THREADS / C::SLABS;
        Fragment a[4];
        F::template decode<C>(a, problem, 0, block, slab);
        for (int i = 0; i < 32; ++i) {  // as common/mma.cuh describes a fragment
          const int step = i / 8, j = i / 2 % 4, half = i % 2;
          const int row = top + 64 * block + thread / 32 * 16 + thread % 32 / 4 + 8 * (j % 2);
          const int k = left + 64 * slab + 16 * step + 2 * (thread % 4) + 8 * (j / 2) + half;
          out[row * width + k] = Pairs<typename F::T>::value(a[step][j] >> 16 * half) * F::GAIN;
        }
      }
    }
  }
  std::fwrite(out.data(), sizeof(float), out.size(), stdout);
}

// A slab is 128 of K here, and a token's channels are in the order that quantize_rows.cu says.
template <class F> void write_fp8(const Problem& problem) {
  using C = Shape<128, 128>;
  struct Fp8Tokens : C {
    enum { SLABS = 1 };
  };
  const int width = round_up(problem.depth, PAD);
  std::vector<float> out(round_up(problem.rows, PAD) * width);
  for (int top = 0; top < problem.rows; top += C::WEIGHT_ROWS) {
    for (int left = 0; left < problem.depth; left += C::TILE_K) {
      shared_memory.assign(F::bytes(C::WEIGHT_ROWS, C::TILE_K), -1);
      for (threadIdx.x = 0; threadIdx.x < WARPGROUP; ++threadIdx.x) load<F, C>(problem, top, left);
      for (int v = 0; v < 2 * WARPGROUP * 64; ++v) {
        const int thread = threadIdx.x = v / 64 % WARPGROUP, block = v / 64 / WARPGROUP;
        const int step = v / 16 % 4, j = v / 4 % 4, place = thread % 4 * 4 + v % 4;
        const typename F::template Fp8Slab<Fp8Tokens> slab(0, block, 0);
        Fragment a;
        slab.decode(a, step);
        const int code = a[j] >> v % 4 * 8 & 255, exponent = code >> 3 & 15;
        const float size = std::ldexp(code % 8 + 8 * (exponent > 0), std::max(exponent, 1) - 10);
        const int row = top + 64 * block + thread / 32 * 16 + thread % 32 / 4 + 8 * (j % 2);
        out[row * width + left + 32 * step + 16 * (j / 2) + place % 2 * 8 + place / 2] =
            (code >> 7 ? -size : size) * slab.GAIN * (j % 2 ? slab.scales().y : slab.scales().x);
      }
    }
  }
  std::fwrite(out.data(), sizeof(float), out.size(), stdout);
}

template <class F> void run(int n, int k, bool w4a8) {
  const int64_t expert = global_memory.size() / 2;
  const Problem problem{n, k, {expert, expert / ceil_div(n, 64)}};
  write_decoded<F, Shape<128, 128>>(problem);
  write_decoded<F, Shape<STRIP, F::bytes(64, 64) < 4096 ? 256 : 128>>(problem);
  if constexpr (std::is_same_v<F, formats::int4<typename F::T, 64>>) {
    if (w4a8) write_fp8<F>(problem);
  }
}

int main(int count, char** arguments) {
  global_memory.assign(std::istreambuf_iterator<char>(std::cin), {});
#define FORMAT(NAME, T, GROUP)                                   \
  if (arguments[1] == std::string(#NAME " " #T " " #GROUP)) {    \
    run<formats::NAME<T, GROUP>>(std::atoi(arguments[2]), std::atoi(arguments[3]), count > 4); \
  }
  FORMATS
}
