// Takes one warpgroup's accumulators to memory: bias and scale, activation, and the store.
#pragma once

#include "common/row_weight.cuh"
#include "formats/format.cuh"
#include "gemm/activation.cuh"
#include "gemm/requantize.cuh"

template <class C> class Epilogue {
  using T = typename C::T;
  using Format = typename C::Format;
  static constexpr bool GEMM1 = C::GEMM1, TRANSPOSED = C::TRANSPOSED;
  static constexpr int TILE_N = C::TILE_N, GROUP_M = C::GROUP_M, M_BLOCKS = C::M_BLOCKS;
  static constexpr bool REQUANTIZES = GEMM1 && C::FP8_TOKENS && !W4A8<C>;
  // Whether it heeds `both_halves`. The largest tiles have no register to spare.
  static constexpr bool SPLITS = GEMM1 && M_BLOCKS * TILE_N / 2 < 128;
  static constexpr bool SCALES_ROWS = Format::SCALING == Scaling::rows;
  static constexpr bool WEIGHS_EARLY = !GEMM1 && !C::FUSED_FINALIZE && SPLITS_WEIGHTS<T>;

  // Results pass through shared memory, PASS_N of N at a time, so that they leave in whole lines.
  // Unless the tile is transposed, a warp has whole rows, and takes eight of them at a time.
  static constexpr int PASS_N =
      C::HANDS_OVER ? TILE_N : smaller(TILE_N, TRANSPOSED ? 32 : GEMM1 ? 256 : 128);
  static constexpr int PASS_TOKENS = TRANSPOSED ? PASS_N : 4 * 8;
  static constexpr int PASS_CHUNKS = (TRANSPOSED ? GROUP_M : PASS_N) / (GEMM1 ? 16 : 8);
  static constexpr int PITCH = (PASS_CHUNKS + 1) * 16;  // odd in chunks: no bank conflicts
  static constexpr int TOKENS = TRANSPOSED ? TILE_N : GROUP_M;
  static constexpr int TOKEN_PASSES = ceil_div(TOKENS, WARPGROUP);
  static constexpr int CHANNELS = TRANSPOSED ? GROUP_M : TILE_N;
  static_assert(TRANSPOSED || (TILE_N % PASS_N == 0 && M_BLOCKS == 1));

 public:
  static constexpr int BYTES = PASS_TOKENS * PITCH;  // per warpgroup
  static_assert((TOKENS + CHANNELS) * sizeof(float) <= BYTES);

  __device__ Epilogue(const Problem& problem, const Tensors& tensors, char* staging, int warpgroup,
                      const Tile& tile)
      : problem_(problem),
        tensors_(tensors),
        staging_(staging + warpgroup * BYTES),
        warpgroup_(warpgroup),
        expert_(tile.expert) {
    // Read afresh, or every address below is worked out early and kept in a register for good.
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread_));
    thread_ %= WARPGROUP;
    const int m = warpgroup * GROUP_M;
    first_weight_row_ = tile.channel_tile * C::WEIGHT_ROWS + (TRANSPOSED ? m : 0);
    first_row_ = tile.first_row + (TRANSPOSED ? 0 : m);
    rows_ = min(TOKENS, tile.rows - (TRANSPOSED ? 0 : m));
    // These are loaded now, so that they arrive during the K loop.
    if constexpr (SCALES_ROWS) {
      const float* scales = static_cast<const float*>(or_one(tensors.weight_scales));
#pragma unroll
      for (int h = 0; h < 2 * M_BLOCKS; ++h) {
        const int row =
            first_weight_row_ + h / 2 * 64 + thread_ / 32 * 16 + thread_ % 32 / 4 + h % 2 * 8;
        row_scales_[h] = scales[problem.weight_scale_index<C>(expert_, row)];
      }
    }
    if constexpr (WEIGHS_EARLY) {
#pragma unroll
      for (int pass = 0; pass < TOKEN_PASSES; ++pass) row_weights_[pass] = row_weight(pass);
    }
  }

  __device__ int rows() const { return rows_; }

  __device__ void run(Accumulators<C>& acc) {
    if (rows_ <= 0) return;
    if constexpr (C::HANDS_OVER) meet(EMPTY, true);
    if constexpr (SCALES_ROWS || Format::GAIN != 1) apply_row_scales(acc);
    if (WEIGHS_EARLY && problem_.scale_rows && !tensors_.bias) {
      weigh_and_bias<false>(acc);
    } else if (tensors_.bias || problem_.scale_rows) {
      weigh_and_bias<true>(acc);
    }
    if constexpr (REQUANTIZES) input_scale_ = input_scale_of(problem_, tensors_, expert_);
    if constexpr (GEMM1) {
      activate_and_store(acc);
      if constexpr (REQUANTIZES) {
        if (problem_.requantize.wanted && !requantizes_at_once()) count_channels();
      }
    } else if constexpr (C::HANDS_OVER) {
      hand_over(acc);
    } else {
      store(acc, 1, 0, [](float* first, float* second) {
        return uint2{pack_pair<T>(first[0], first[1]), pack_pair<T>(second[0], second[1])};
      });
    }
  }

  // If HANDS_OVER, a spare warp calls this for each of the warpgroup's tiles. It stores the results
  // while the warpgroup multiplies the next one.
  __device__ void take_over() const {
    constexpr int SWEEP = 32 / PASS_CHUNKS, BATCH = 4;
    static_assert(TILE_N % (BATCH * SWEEP) == 0);
    if (rows_ <= 0) return;
    meet(EMPTY, false);
    const int own = thread_ % 32 / PASS_CHUNKS, chunk = thread_ % PASS_CHUNKS;
    const int channel = first_weight_row_ + chunk * 8;
    const int rows = channel < problem_.channels ? rows_ - own : 0;
    const uint32_t from = shared_address(staging_) + own * PITCH + chunk * 16;
    T* out = at_offset<T>(tensors_.out, problem_.out_offset) +
             int64_t{first_row_ + own} * problem_.channels + channel;
    meet(FULL, true);
#pragma unroll 1
    for (int first = 0; first < rows_; first += BATCH * SWEEP) {
      uint4 bits[BATCH];
#pragma unroll
      for (int b = 0; b < BATCH; ++b) read_words<4>(&bits[b].x, from + (first + b * SWEEP) * PITCH);
#pragma unroll
      for (int b = 0; b < BATCH; ++b, out += SWEEP * problem_.channels) {
        if (first + b * SWEEP < rows) *reinterpret_cast<uint4*>(out) = bits[b];
      }
    }
    __syncwarp();
  }

 private:
  // The barriers between a warpgroup and its spare warp, after those that ptx.cuh uses.
  static constexpr int EMPTY = 4, FULL = EMPTY + C::WARPGROUPS;

  __device__ void meet(int barrier, bool waits) const {
    barrier += warpgroup_;
    if (waits) asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(WARPGROUP + 32) : "memory");
    else asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(WARPGROUP + 32) : "memory");
  }

  // Stages 16 tokens by 16 channels at a time.
  __device__ void hand_over(const Accumulators<C>& acc) const {
    static_assert(TRANSPOSED && !C::FUSED_FINALIZE && TILE_N % 16 == 0);
    if (tensors_.bias || problem_.scale_rows) sync();  // those lay where the results will
    const int lane = thread() % 32, token = lane / 16 * 8 + lane % 8;
    const uint32_t own =
        shared_address(staging_) + token * PITCH + thread() / 32 * 32 + lane / 8 % 2 * 16;
#pragma unroll
    for (int j = 0; j < TILE_N / 8; j += 2) {
      if (8 * j >= rows_) continue;
#pragma unroll
      for (int i = 0; i < M_BLOCKS; ++i) {
        const float *a = acc[i][j], *b = acc[i][j + 1];
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(own + 8 * j * PITCH + i * 128), "r"(pack_pair<T>(a[0], a[1])),
                     "r"(pack_pair<T>(a[2], a[3])), "r"(pack_pair<T>(b[0], b[1])),
                     "r"(pack_pair<T>(b[2], b[3])) : "memory");
      }
    }
    meet(FULL, false);
  }

  __device__ int thread() const { return thread_; }

  __device__ int slot_of(int token) const {
    return __ldcg(at_offset<int>(tensors_.workspace, problem_.row_slots) + first_row_ + token);
  }

  // The routing weight of this thread's token in a pass, if this GEMM applies it.
  __device__ float row_weight(int pass) const {
    const int token = pass * WARPGROUP + thread();
    const float* weights = at_offset<float>(tensors_.workspace, problem_.row_weights) + first_row_;
    return problem_.scale_rows && token < rows_ ? __ldcg(weights + token) : 1.0f;
  }

  // Whether the results' channels are shuffled, as the RowOrder leaves them with a gate.
  __device__ bool shuffled() const {
    return GEMM1 && Format::SHUFFLES && problem_.gated && problem_.rows.shuffle;
  }

  // Chunk c of a token's staged results, in the order of their channels.
  __device__ uint4 staged_chunk(const char* token, int c) const {
    if (!shuffled()) return *at_offset<uint4>(token, c * 16);
    const uint2* halves = at_offset<uint2>(token, c / 2 * 32) + c % 2;
    const uint2 even = halves[0], odd = halves[2];
    return {__byte_perm(even.x, odd.x, 0x5410), __byte_perm(even.x, odd.x, 0x7632),
            __byte_perm(even.y, odd.y, 0x5410), __byte_perm(even.y, odd.y, 0x7632)};
  }

  // Whether this block has a whole group of 128 channels.
  __device__ bool requantizes_at_once() const {
    constexpr bool WIDE = REQUANTIZES && C::WARPGROUPS == 2 && C::WEIGHT_ROWS == 2 * FP8_GROUP;
    return WIDE && problem_.gated && problem_.requantize.wanted;
  }

  __device__ bool both_halves() const { return SPLITS && problem_.both_halves; }

  __device__ int first_channel() const { return first_weight_row_ >> problem_.gated; }

  __device__ Requantizer<C> requantizer(int channel = 0) const {
    return {problem_, tensors_, input_scale_, first_channel() + channel, thread()};
  }

  __device__ void count_channels() const {
    const int channels = min(CHANNELS >> problem_.gated, problem_.channels - first_channel());
#pragma unroll 1
    for (int c = 0; c < smaller(channels, CHANNELS); c += FP8_GROUP) {
      requantizer(c).count(min(channels - c, FP8_GROUP), first_row_, rows_, warpgroup_);
    }
  }

  // Before shared memory is written or read.
  __device__ void sync() const {
    const bool shared = TRANSPOSED && requantizes_at_once();
    shared ? sync_both_warpgroups() : sync_warpgroup<C::WARPGROUPS>(warpgroup_);
  }

  __device__ void apply_row_scales(Accumulators<C>& acc) const {
    const float gain = Format::GAIN * (SCALES_ROWS ? factor_of(problem_, tensors_, expert_) : 1.0f);
    for_values<C>([&](int i, int j, int r) {
      acc[i][j][r] *= (SCALES_ROWS ? row_scales_[2 * i + r / 2] : 1.0f) * gain;
    });
  }

  template <bool BIASED> __device__ void weigh_and_bias(Accumulators<C>& acc) const {
    float *biases = reinterpret_cast<float*>(staging_), *scales = biases + CHANNELS;
    sync();
    for (int c = thread(); BIASED && c < CHANNELS; c += WARPGROUP) {
      const int row = first_weight_row_ + Format::template row_of_sums<C>(c, problem_);
      const bool has_bias = tensors_.bias && row < problem_.weight_rows();
      biases[c] = has_bias ? bias_of<C>(problem_, tensors_, expert_, row) : 0.0f;
    }
#pragma unroll
    for (int pass = 0; pass < TOKEN_PASSES; ++pass) {
      const int token = pass * WARPGROUP + thread();
      const float weight = WEIGHS_EARLY ? early_part(row_weights_[pass]) : row_weight(pass);
      if (token < TOKENS) scales[token] = weight;
    }
    sync();
    const int lane = thread() % 32, warp = thread() / 32;
#pragma unroll
    for (int j = 0; j < TILE_N / 8; ++j) {
#pragma unroll
      for (int i = 0; i < M_BLOCKS; ++i) {
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          const int m = 64 * i + 16 * warp + lane / 4 + 8 * (r / 2);
          const int n = 8 * j + 2 * (lane % 4) + r % 2;
          const float bias = biases[TRANSPOSED ? m : n], scale = scales[TRANSPOSED ? n : m];
          float& value = acc[i][j][r];
          value = !BIASED ? value * scale : GEMM1 ? value * scale + bias : (value + bias) * scale;
        }
      }
    }
    if (!TRANSPOSED) sync();
  }

  __device__ void activate_and_store(Accumulators<C>& acc) const {
    const bool gated = problem_.gated && !both_halves();
    const auto store_with = [&](int round, auto activation) {
      const bool swap =
          SPLITS ? (round == 1) != problem_.up_first : round == 1 || problem_.up_first;
      store(acc, gated ? 1 : 2, round, [&](float* first, float* second) {
        const auto value = [&](int r) {
          const float2 sums = Format::template in_order<C>(first[r], second[r], problem_);
          return activation(swap ? sums.y : sums.x, swap ? sums.x : sums.y);
        };
        return uint2{pack_pair<T>(value(0), value(1))};
      });
    };
    if (problem_.activation.plain_swiglu) return store_with(0, Swiglu());
    // With no gate, each half of the rows is stored in a round of its own.
#pragma unroll 1
    for (int round = 0; round < (gated ? 1 : 2); ++round) {
      pin<C>(acc);  // or work that the rounds share is held in registers
      if (problem_.activation.situ) {  // outside this loop, the large FP8 tile spills
        store_with(0, Situ{problem_.activation});
      } else {
        // Made here, or its constants stay in registers through the other branch.
        store_with(round, AnyActivation(problem_, tensors_, expert_));
      }
    }
  }

  // A unit is 8 tokens by 16 weight rows: two 8x8 matrices, of each of which a thread holds two
  // values. In a gated tile they are gate and up. `results(first, second)` gives a unit's two
  // matrices in 16 bits, or GEMM1's one. Chunk c of the results, eight channels, becomes chunk
  // `c * spread + shift` of the output.
  template <class Results>
  __device__ void store(Accumulators<C>& acc, int spread, int shift, Results results) const {
    constexpr int WIDTH = GEMM1 ? 16 : 32;  // of a unit's results, in bytes
    const int warp = thread() / 32;
    const uint32_t base = shared_address(staging_) + warp * (TRANSPOSED ? WIDTH : 8 * PITCH);
    const auto stage = [](uint2 pairs, uint32_t address) {
      store_matrix<TRANSPOSED>(address, PITCH, pairs.x);
      if (!GEMM1) store_matrix<TRANSPOSED>(address + 16, PITCH, pairs.y);
    };
    const auto channel_at = [&](int weight_row) {
      const int chunk = (first_weight_row_ + weight_row) / (GEMM1 ? 16 : 8);
      return ((chunk + thread() % PASS_CHUNKS) * spread + shift) * 8;
    };
#pragma unroll
    for (int n = 0; n < TILE_N; n += PASS_N) {
      if constexpr (TRANSPOSED) {
        if (n >= rows_) continue;
        sync();
#pragma unroll
        for (int v = 0; v < PASS_N / 8 * M_BLOCKS; ++v) {
          const int i = v % M_BLOCKS, u = v / M_BLOCKS;
          if (n + 8 * u >= TILE_N) continue;
          float* unit = acc[i][n / 8 + u];
          stage(results(unit, unit + 2), base + 8 * u * PITCH + 4 * i * WIDTH);
        }
        sync();
        if constexpr (REQUANTIZES) {
          if (requantizes_at_once()) {
            write_out_fp8(n);
            continue;
          }
        }
        write_out<WARPGROUP, PASS_TOKENS>(staging_, n, channel_at(0));
      } else {
#pragma unroll
        for (int r = 0; r < 4; r += 2) {
          const auto unit = [&](int u) {
            return results(acc[0][n / 8 + 2 * u] + r, acc[0][n / 8 + 2 * u + 1] + r);
          };
          char* staged = staging_ + warp * 8 * PITCH;
          const int first = 16 * warp + 4 * r;
          __syncwarp();
          uint2 pairs[PASS_N / 16];
#pragma unroll
          for (int u = 0; u < PASS_N / 16; ++u) pairs[u] = unit(u);
          if constexpr (REQUANTIZES) {
            if (requantizes_at_once()) {
              requantizer().template store_fragments<PITCH>(pairs, staged, first_row_ + first,
                                                            rows_ - first, shuffled());
              continue;
            }
          }
#pragma unroll
          for (int u = 0; u < PASS_N / 16; ++u) stage(pairs[u], base + u * WIDTH);
          __syncwarp();
          write_out<32, 8>(staged, first, channel_at(n));
        }
      }
    }
  }

  // THREADS threads write COUNT tokens.
  template <int THREADS, int COUNT>
  __device__ void write_out(const char* staged, int first_token, int channel) const {
    constexpr int SWEEP = THREADS / PASS_CHUNKS;  // tokens that they write at once
    static_assert(THREADS % PASS_CHUNKS == 0);
    int own = thread() % THREADS / PASS_CHUNKS;
    asm volatile("" : "+r"(own));  // or the addresses of all passes are held in registers at once
    const int width = problem_.channels << both_halves();
    const int tokens = channel < width ? min(COUNT, rows_ - first_token) : 0;
    const char* from = staged + own * PITCH;
    T* out = at_offset<T>(tensors_.out, problem_.out_offset) + unsigned(channel);
#pragma unroll
    for (int t = 0; t < COUNT; t += SWEEP) {
      if (own + t >= tokens) continue;
      const uint4 chunk = staged_chunk(from + t * PITCH, thread_ % PASS_CHUNKS);
      if constexpr (C::FUSED_FINALIZE) {
        const int token = slot_of(first_token + own + t) / problem_.top_k;
        add_chunk(out + int64_t{token} * problem_.channels, chunk);
      } else {
        T* row = out + int64_t{first_row_ + first_token + own} * width;
        *reinterpret_cast<uint4*>(row + t * width) = chunk;
      }
    }
  }

  // Each warpgroup takes half of the tokens, with the channels of both.
  __device__ void write_out_fp8(int first_token) const {
    int thread = thread_;
    asm volatile("" : "+r"(thread));
    const int own = warpgroup_ * Requantizer<C>::SWEEP + thread / GROUP_LANES;
    const char* from = staging_ + (thread / 8 % 2 - warpgroup_) * BYTES;
    const Requantizer<C> to = requantizer();
#pragma unroll
    for (int t = 0; t < PASS_TOKENS; t += 2 * Requantizer<C>::SWEEP) {
      const int token = first_token + own + t;
      to.store(staged_chunk(from + (own + t) * PITCH, thread & 7), first_row_ + token,
               token < rows_);
    }
  }

  __device__ static void add_chunk(T* to, uint4 chunk) {
    if constexpr (is_bf16<T>) {
      asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(chunk.x),
                   "r"(chunk.y), "r"(chunk.z), "r"(chunk.w));
    } else {
      asm volatile("red.global.add.noftz.v4.f16x2 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(chunk.x),
                   "r"(chunk.y), "r"(chunk.z), "r"(chunk.w));
    }
  }

  const Problem& problem_;
  const Tensors& tensors_;
  char* staging_;
  unsigned thread_;
  int warpgroup_, expert_, first_weight_row_, first_row_, rows_;
  float row_scales_[2 * M_BLOCKS], row_weights_[TOKEN_PASSES], input_scale_;
};
