// Takes one warpgroup's accumulators to memory: bias and scale, activation, and the store.
#pragma once

#include "gemm/activation.cuh"
#include "gemm/requantize.cuh"

class Epilogue {
  // Results pass through shared memory, PASS_N of N at a time, so that they leave in whole lines.
  // Unless the tile is transposed, a warp has whole rows, and takes eight of them at a time.
  static constexpr int PASS_N = smaller(TILE_N, TRANSPOSED ? 32 : GEMM1 ? 256 : 128);
  static constexpr int PASS_TOKENS = TRANSPOSED ? PASS_N : 4 * 8;
  static constexpr int PASS_CHUNKS = (TRANSPOSED ? GROUP_M : PASS_N) / (GEMM1 ? 16 : 8);
  static constexpr int PITCH =
      (PASS_CHUNKS + 1) * 16;  // an odd number of chunks: no bank conflicts
  static constexpr int TOKENS = TRANSPOSED ? TILE_N : GROUP_M;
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
    first_weight_row_ = tile.channel_tile * TILE_CHANNELS + (TRANSPOSED ? m : 0);
    first_row_ = tile.first_row + (TRANSPOSED ? 0 : m);
    rows_ = min(TOKENS, tile.rows - (TRANSPOSED ? 0 : m));
    if constexpr (FP4) {  // loaded now, so that they arrive during the K loop
#pragma unroll
      for (int h = 0; h < 2 * M_BLOCKS; ++h) {
        const int row =
            first_weight_row_ + h / 2 * 64 + thread_ / 32 * 16 + thread_ % 32 / 4 + h % 2 * 8;
        const bool global = FORMAT == Format::nvfp4;
        global_scales_[h] =
            global ? tensors.weight_scales[problem.weight_scale_index(expert_, row)] : 1;
      }
    }
  }

  __device__ int rows() const { return rows_; }

  __device__ void run(Accumulators& acc) const {
    if (rows_ <= 0) return;
    if constexpr (FP4) apply_global_scales(acc);
    if (tensors_.bias || problem_.scale_rows) scale_and_bias(acc);
    if constexpr (GEMM1) {
      activate_and_store(acc);
      if (FP8_TOKENS && problem_.requantize.wanted && !requantizes_at_once()) count_channels();
    } else {
      store(acc, 1, 0, [](float* first, float* second) {
        return uint2{pack_pair<T>(first[0], first[1]), pack_pair<T>(second[0], second[1])};
      });
    }
  }

 private:
  __device__ int thread() const { return thread_; }

  __device__ int slot_of(int token) const {
    return __ldcg(at_offset<int>(tensors_.workspace, problem_.row_slots) + first_row_ + token);
  }

  // Whether this block has a whole group of 128 channels.
  __device__ bool requantizes_at_once() const {
    constexpr bool WIDE = GEMM1 && FP8_TOKENS && WARPGROUPS == 2 && TILE_CHANNELS == 2 * FP8_GROUP;
    return WIDE && problem_.gated && problem_.requantize.wanted;
  }

  __device__ int first_channel() const { return first_weight_row_ >> problem_.gated; }

  __device__ Requantizer requantizer(int channel = 0) const {
    return {problem_, tensors_, expert_, first_channel() + channel, thread()};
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
    shared ? sync_both_warpgroups() : sync_warpgroup<WARPGROUPS>(warpgroup_);
  }

  __device__ void apply_global_scales(Accumulators& acc) const {
#pragma unroll
    for (int v = 0; v < M_BLOCKS * TILE_N / 2; ++v) {
      const int i = v % M_BLOCKS, r = v / M_BLOCKS % 4;
      acc[i][v / M_BLOCKS / 4][r] *= global_scales_[2 * i + r / 2] * FP4_GAIN;
    }
  }

  __device__ void scale_and_bias(Accumulators& acc) const {
    float *biases = reinterpret_cast<float*>(staging_), *scales = biases + CHANNELS;
    sync();
    for (int c = thread(); c < CHANNELS; c += WARPGROUP) {
      const WeightRow row = weight_row(first_weight_row_ + c, problem_.gated);
      const bool has_bias = tensors_.bias && row.channel < problem_.channels;
      const int64_t index = problem_.bias_strides.of(expert_, row);
      biases[c] = has_bias ? load_float(tensors_.bias, problem_.bias_type, index) : 0.0f;
    }
    const float* weights = at_offset<float>(tensors_.workspace, problem_.slot_weights);
    for (int t = thread(); t < TOKENS; t += WARPGROUP) {
      scales[t] = problem_.scale_rows && t < rows_ ? __ldcg(weights + slot_of(t)) : 1.0f;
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
          value = GEMM1 ? value * scale + bias : (value + bias) * scale;
        }
      }
    }
    if (!TRANSPOSED) sync();
  }

  __device__ void activate_and_store(Accumulators& acc) const {
    const bool gated = problem_.gated;
    const auto store_with = [&](int round, auto activation) {
      const bool swap = round == 1 || problem_.up_first;
      store(acc, gated ? 1 : 2, round, [&](float* first, float* second) {
        const auto value = [&](int r) {
          return activation(swap ? second[r] : first[r], swap ? first[r] : second[r]);
        };
        return uint2{pack_pair<T>(value(0), value(1))};
      });
    };
    if (problem_.activation.plain_swiglu) return store_with(0, Swiglu());
    const AnyActivation activation(problem_, tensors_, expert_);
    // With no gate, each half of the rows is stored in a round of its own.
#pragma unroll 1
    for (int round = 0; round < (gated ? 1 : 2); ++round) {
      pin(acc);  // or work that the rounds share is held in registers
      store_with(round, activation);
    }
  }

  // A unit is 8 tokens by 16 weight rows: two 8x8 matrices, of each of which a thread holds two
  // values. In a gated tile they are gate and up. `results(first, second)` gives a unit's two
  // matrices in 16 bits, or GEMM1's one. Chunk c of the results, eight channels, becomes chunk
  // `c * spread + shift` of the output.
  template <class Results>
  __device__ void store(Accumulators& acc, int spread, int shift, Results results) const {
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
        if (requantizes_at_once()) {
          write_out_fp8(n);
        } else {
          write_out<WARPGROUP, PASS_TOKENS>(staging_, n, channel_at(0));
        }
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
          if constexpr (GEMM1 && FP8_TOKENS) {
            if (requantizes_at_once()) {
              requantizer().store_fragments<PITCH>(pairs, staged, first_row_ + first,
                                                   rows_ - first);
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
    const int tokens = channel < problem_.channels ? min(COUNT, rows_ - first_token) : 0;
    const char* from = staged + own * PITCH + thread() % PASS_CHUNKS * 16;
    T* out = at_offset<T>(tensors_.out, problem_.out_offset) + unsigned(channel);
#pragma unroll
    for (int t = 0; t < COUNT; t += SWEEP) {
      if (own + t >= tokens) continue;
      const uint4 chunk = *reinterpret_cast<const uint4*>(from + t * PITCH);
      if constexpr (FUSED_FINALIZE) {
        const int token = slot_of(first_token + own + t) / problem_.top_k;
        add_chunk(out + int64_t{token} * problem_.channels, chunk);
      } else {
        T* row = out + int64_t{first_row_ + first_token + own} * problem_.channels;
        *reinterpret_cast<uint4*>(row + t * problem_.channels) = chunk;
      }
    }
  }

  // Each warpgroup takes half of the tokens, with the channels of both.
  __device__ void write_out_fp8(int first_token) const {
    int thread = thread_;
    asm volatile("" : "+r"(thread));
    const int own = warpgroup_ * Requantizer::SWEEP + thread / GROUP_LANES;
    const char* from = staging_ + (thread / 8 % 2 - warpgroup_) * BYTES + thread % 8 * 16;
    const Requantizer to = requantizer();
#pragma unroll
    for (int t = 0; t < PASS_TOKENS; t += 2 * Requantizer::SWEEP) {
      const int token = first_token + own + t;
      to.store(*reinterpret_cast<const uint4*>(from + (own + t) * PITCH), first_row_ + token,
               token < rows_);
    }
  }

  template <class U> __device__ static void add_chunk(U* to, uint4 chunk) {
    if constexpr (is_same<U, bf16>) {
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
  float global_scales_[2 * M_BLOCKS];
};
