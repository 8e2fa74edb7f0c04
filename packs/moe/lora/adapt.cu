// Adds B (A x) to each row of a GEMM's result, with the factors of its token's adapter and its
// expert. The rows of a tile that share an adapter go through the tensor cores 16 at a time.
#include "common/mma.cuh"
#include "common/row_weight.cuh"
#include "lora/span.cuh"

constexpr int WARPS = LORA_THREADS / 32, PIECE = 16, MOST_RANK = 64;
constexpr int RUN = 32;  // a warp's step along K, or along the channels

// A is [adapters, experts, rank, depth], and B is [adapters, experts, channels, rank].
struct Factor {
  const void* data;
  int64_t adapter, expert, row;  // elements
};

struct Factors {
  Factor a, b;
  int rank;  // a multiple of 8, or 0 to add nothing
};

struct Adapt {
  int depth, channels, adapters, id_bytes;
  int halves;       // 2 if the result has a gate
  bool first_gemm;  // whose input is the tokens, and not the rows
  bool scale_rows;  // as in that GEMM's Problem
  int64_t source_offset, source_stride, out_offset;  // bytes
};

// Up to 16 rows with one expert and one adapter.
struct Piece {
  int sources[PIECE], rows[PIECE];
  float gains[PIECE];
  float partial[WARPS][PIECE][MOST_RANK + 8];  // each warp's share of A x
  alignas(8) uint32_t shrunk[PIECE][MOST_RANK / 2 + 4];
};

// The order along K does not matter while both operands have the same. So a lane loads neighbours.
template <class T, int RANK> class Adapter {
  static constexpr int BATCH = MOST_RANK / RANK;  // steps in flight

 public:
  __device__ Adapter(const Adapt& shape, const Factors& factors, Piece& piece, int count,
                     int adapter, int expert)
      : shape_(shape),
        factors_(factors),
        piece_(piece),
        count_(count),
        adapter_(adapter),
        expert_(expert) {}

  // The whole block calls this.
  __device__ void run(const char* source, T* out) const {
    shrink(source);
    __syncthreads();
    for (int i = threadIdx.x; i < PIECE * RANK / 2; i += LORA_THREADS) {
      const int row = i / (RANK / 2), pair = i % (RANK / 2);
      float2 sum{};
#pragma unroll
      for (const auto& part : piece_.partial) {
        sum.x += part[row][2 * pair], sum.y += part[row][2 * pair + 1];
      }
      piece_.shrunk[row][pair] = pack_pair<T>(sum.x, sum.y);
    }
    __syncthreads();
    wait_for_previous_kernel();
    expand(out);
  }

 private:
  __device__ static int warp() { return threadIdx.x / 32; }
  __device__ static int line() { return threadIdx.x % 32 / 4; }  // of either operand
  __device__ static int quarter() { return threadIdx.x % 4; }

  __device__ const T* matrix(const Factor& f) const {
    return static_cast<const T*>(f.data) + adapter_ * f.adapter + expert_ * f.expert;
  }

  template <class Body> __device__ static void repeat(int count, Body body) {
#pragma unroll
    for (int i = 0; i < count; ++i) body(i);
  }

  // The warps share out K.
  __device__ void shrink(const char* source) const {
    const T* a = matrix(factors_.a) + line() * factors_.a.row;
    const T* tokens[2];
    repeat(2, [&](int h) {
      const int row = line() + 8 * h;
      tokens[h] =
          row < count_ ? at_offset<T>(source, piece_.sources[row] * shape_.source_stride) : nullptr;
    });
    float sums[RANK / 8][4] = {};
    for (int first = warp() * RUN; first < shape_.depth; first += BATCH * WARPS * RUN) {
      uint4 x[BATCH][2] = {}, w[BATCH][RANK / 8] = {};
      repeat(BATCH, [&](int s) {
        const int k = first + s * WARPS * RUN + quarter() * 8;
        const bool inside = k < shape_.depth;
        repeat(2, [&](int h) {
          if (inside && tokens[h]) x[s][h] = __ldcg(reinterpret_cast<const uint4*>(tokens[h] + k));
        });
        repeat(RANK / 8, [&](int n) {
          const uint4* from = reinterpret_cast<const uint4*>(a + 8 * n * factors_.a.row + k);
          if (inside && 8 * n < factors_.rank) w[s][n] = __ldg(from);
        });
      });
      repeat(BATCH, [&](int s) {
        const Fragment early{x[s][0].x, x[s][1].x, x[s][0].y, x[s][1].y};
        const Fragment late{x[s][0].z, x[s][1].z, x[s][0].w, x[s][1].w};
        repeat(RANK / 8, [&](int n) {
          mma<T>(sums[n], early, w[s][n].x, w[s][n].y);
          mma<T>(sums[n], late, w[s][n].z, w[s][n].w);
        });
      });
    }
    repeat(RANK / 2, [&](int v) {
      const int n = v / 4, r = v % 4;
      piece_.partial[warp()][line() + r / 2 * 8][8 * n + 2 * quarter() + r % 2] = sums[n][r];
    });
  }

  // The warps share out the channels. Four MMAs leave eight neighbours of two rows in each lane.
  __device__ void expand(T* out) const {
    Fragment shrunk[RANK / 16];
    repeat(RANK / 16, [&](int k) {
      repeat(4, [&](int j) {
        shrunk[k][j] = piece_.shrunk[line() + j % 2 * 8][8 * k + 2 * quarter() + j / 2];
      });
    });
    const T* b = matrix(factors_.b) + quarter() * 4;
    const auto place = [&](int h, int channel) {
      const int64_t start = int64_t{piece_.rows[line() + 8 * h]} * shape_.channels;
      return reinterpret_cast<uint4*>(out + (start + channel) * shape_.halves);
    };
    const auto is_live = [&](int h, int channel) {
      return line() + 8 * h < count_ && channel < shape_.channels;
    };
    for (int first = warp() * RUN; first < shape_.channels; first += BATCH * WARPS * RUN) {
      uint2 w[BATCH][4][RANK / 16] = {};
      uint4 before[BATCH][2] = {};
      repeat(BATCH, [&](int s) {
        const int start = first + s * WARPS * RUN, own = start + quarter() * 8;
        repeat(4 * RANK / 16, [&](int i) {
          const int j = i % 4, k = i / 4, channel = start + line() / 2 * 8 + 2 * j + line() % 2;
          if (channel < shape_.channels && 16 * k + quarter() * 4 < factors_.rank) {
            const T* from = b + channel * factors_.b.row + 16 * k;
            w[s][j][k] = __ldg(reinterpret_cast<const uint2*>(from));
          }
        });
        repeat(2, [&](int h) {
          if (is_live(h, own)) before[s][h] = __ldcg(place(h, own));
        });
      });
      repeat(BATCH, [&](int s) {
        const int own = first + s * WARPS * RUN + quarter() * 8;
        float sums[4][4] = {};
        repeat(4 * RANK / 16, [&](int i) {
          mma<T>(sums[i % 4], shrunk[i / 4], w[s][i % 4][i / 4].x, w[s][i % 4][i / 4].y);
        });
        repeat(2, [&](int h) {
          if (!is_live(h, own)) return;
          Chunk chunk = unpack_chunk<T>(before[s][h]);
          const float gain = piece_.gains[line() + 8 * h];
          repeat(8, [&](int c) { chunk.values[c] += gain * sums[c / 2][2 * h + c % 2]; });
          *place(h, own) = pack_chunk<T>(chunk);
        });
      });
    }
  }

  const Adapt& shape_;
  const Factors& factors_;
  Piece& piece_;
  int count_, adapter_, expert_;
};

// Cuts a tile's rows into pieces. Thread i holds row i.
class Pieces {
 public:
  // The whole block calls this. `adapter` is -1 for none.
  __device__ explicit Pieces(int adapter) : adapter_(adapter) {
    __shared__ int adapters[LORA_THREADS], warp_starts[WARPS];
    __shared__ int2 starts[LORA_THREADS];
    starts_ = starts;
    adapters[threadIdx.x] = adapter;
    __syncthreads();
    for (int i = 0; adapter >= 0 && i < threadIdx.x; ++i) place_ += adapters[i] == adapter;
    const bool starts_one = adapter >= 0 && place_ % PIECE == 0;
    const unsigned lane = threadIdx.x % 32, lanes = __ballot_sync(ALL_LANES, starts_one);
    if (lane == 0) warp_starts[threadIdx.x / 32] = __popc(lanes);
    count_ = __syncthreads_count(starts_one);
    int index = __popc(lanes & ((1u << lane) - 1));
    for (int warp = 0; warp < threadIdx.x / 32; ++warp) index += warp_starts[warp];
    if (starts_one) starts[index] = {adapter, place_};
    __syncthreads();
  }

  __device__ int count() const { return count_; }
  __device__ int adapter_of(int piece) const { return starts_[piece].x; }

  // This thread's place in a piece, or -1.
  __device__ int place_in(int piece) const {
    const unsigned place = place_ - starts_[piece].y;
    return adapter_ == adapter_of(piece) && place < PIECE ? place : -1;
  }

 private:
  const int2* starts_;   // each piece's adapter and first place
  int adapter_, count_;
  int place_ = 0;  // among the rows with this adapter
};

// Block (x, y) takes a half of a tile, and every gridDim.y-th of its pieces.
template <class T>
__global__ void __launch_bounds__(LORA_THREADS, 2)
    adapt(void* workspace, const void* source, void* out, const void* adapter_ids,
          const __grid_constant__ Factors first, const __grid_constant__ Factors second,
          const __grid_constant__ SortedRows sorted, const __grid_constant__ Adapt shape) {
  __shared__ Piece piece;
  let_next_kernel_start();
  const int half = blockIdx.x % shape.halves;
  const Factors& factors = half ? second : first;
  const Span span = factors.rank ? span_of(sorted, workspace, blockIdx.x / shape.halves) : Span{};
  if (blockIdx.y >= span.rows) return wait_for_previous_kernel();

  const int row = span.first_row + threadIdx.x;
  int token = 0, adapter = -1;
  float gain = shape.first_gemm ? SUMS_GAIN : 1.0f;
  if (threadIdx.x < span.rows) {
    token = slot_of(sorted, workspace, row) / sorted.top_k;
    const int64_t id = load_id(adapter_ids, shape.id_bytes, token);
    adapter = uint64_t(id) < shape.adapters ? id : -1;
    if (shape.scale_rows) {
      const float weight = __ldcg(at_offset<float>(workspace, sorted.row_weights) + row);
      gain *= shape.first_gemm ? weight : early_part(weight);
    }
  }
  const Pieces pieces(adapter);
  if (!shape.first_gemm) wait_for_previous_kernel();  // GEMM2 lets this start before its own wait

  const char* from = at_offset<char>(source, shape.source_offset);
  T* to = at_offset<T>(out, shape.out_offset) + 8 * half;
  for (int index = blockIdx.y; index < pieces.count(); index += gridDim.y) {
    const int place = pieces.place_in(index), own = pieces.adapter_of(index);
    if (place >= 0) {
      piece.sources[place] = shape.first_gemm ? token : row;
      piece.rows[place] = row, piece.gains[place] = gain;
    }
    const int count = __syncthreads_count(place >= 0);
    if (factors.rank <= 16) {
      Adapter<T, 16>(shape, factors, piece, count, own, span.expert).run(from, to);
    } else if (factors.rank <= 32) {
      Adapter<T, 32>(shape, factors, piece, count, own, span.expert).run(from, to);
    } else {
      Adapter<T, MOST_RANK>(shape, factors, piece, count, own, span.expert).run(from, to);
    }
    __syncthreads();
  }
  wait_for_previous_kernel();  // even with no piece, or the next kernel could overtake that one
}
