// Takes the sort's place for rows that arrive grouped by expert. Each row stays where it is, so all
// that the GEMMs lack is their tables of tiles. No row past its expert's count is read or written.
#include "routing/input.cuh"

struct Groups {
  int capacity;   // the rows from one expert's first to the next one's; or 0, and then
  int alignment;  // an expert starts at the first multiple of this after the one before it
  int counters;   // for each row, that GEMM1 needs at zero
  int scales;     // for each row, that GEMM1 reads
  // Steps through the given scales, in words. With no capacity, rows count from the first of all.
  int64_t scale_expert, scale_row, scale_column;
  bool packed;            // a word is not FP32, but four E8M0 columns
  int64_t copied_scales;  // byte offset into the workspace, of float [scales, rows]
};

struct GroupTensors {
  const int* counts;
  const void* scales;    // for FP8 rows; or null for 1
  const float* weights;  // for each row, or null
};

struct Row {
  int expert, row;
};

// Every block works this out for itself.
class Layout {
 public:
  enum Sum { ROWS, TILES1, TILES2, SUMS };

  // The whole block calls this. Counts are cut to the rows that exist.
  __device__ Layout(const Sort& sort, const Groups& groups, const int* counts)
      : experts_(sort.local_experts) {
    __shared__ Shared shared;
    shared_ = &shared;
    int end = 0, totals[SUMS] = {};
    for (int base = 0; base <= experts_ && threadIdx.x < 32; base += 32) {
      const int e = base + threadIdx.x, room = groups.capacity ? groups.capacity : sort.tokens;
      const int count = e < experts_ ? min(max(counts[e], 0), room) : 0;
      const int span = groups.capacity ? groups.capacity : round_up(count, groups.alignment);
      const int first = min(scan(span, end), sort.tokens), rows = min(count, sort.tokens - first);
      end = min(end, sort.tokens);
      const int own[SUMS] = {rows, ceil_div(rows, sort.gemm1.tile_tokens),
                             ceil_div(rows, sort.gemm2.tile_tokens)};
      shared.first_row[e] = first;
#pragma unroll
      for (int sum = 0; sum < SUMS; ++sum) shared.before[sum][e] = scan(own[sum], totals[sum]);
    }
    __syncthreads();
  }

  __device__ int total(Sum sum) const { return shared_->before[sum][experts_]; }

  // Real rows are numbered with no gaps.
  __device__ Row real_row(int index) const {
    const int e = expert_of(ROWS, index);
    return {e, shared_->first_row[e] + index - shared_->before[ROWS][e]};
  }

  __device__ Band band(Sum tiles, int tile_tokens, int tile) const {
    if (tile >= total(tiles)) return {};
    const int e = expert_of(tiles, tile), first_tile = shared_->before[tiles][e];
    const int rows = shared_->before[ROWS][e + 1] - shared_->before[ROWS][e];
    return band_of(e, shared_->first_row[e], rows, first_tile, tile_tokens, tile - first_tile);
  }

 private:
  struct Shared {
    int first_row[MAX_EXPERTS + 32];
    int before[SUMS][MAX_EXPERTS + 32];  // over the earlier experts
  };

  // Returns `total` plus the sum over the lanes before this one, and adds them all to `total`.
  __device__ static int scan(int own, int& total) {
    int sum = own;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int left = __shfl_up_sync(ALL_LANES, sum, step);
      if (threadIdx.x >= step) sum += left;
    }
    const int before = total + sum - own;
    total += __shfl_sync(ALL_LANES, sum, 31);
    return before;
  }

  __device__ int expert_of(Sum sum, int index) const {
    int low = 0;
    for (int high = experts_; high - low > 1;) {
      const int middle = (low + high) / 2;
      (shared_->before[sum][middle] <= index ? low : high) = middle;
    }
    return low;
  }

  const Shared* shared_;
  int experts_;
};

class Tabulator : InputConverter {
 public:
  __device__ Tabulator(void* workspace, const Sort& sort, const Groups& groups,
                       const GroupTensors& given, const InputTensors& tensors, const Input& input)
      : InputConverter(input, tensors, sort),
        workspace_(workspace),
        sort_(sort),
        groups_(groups),
        given_(given),
        layout_(sort, groups, given.counts) {}

  __device__ void run() const {
    write_table(sort_.gemm1, Layout::TILES1);
    write_table(sort_.gemm2, Layout::TILES2);
    for_real_rows(1, [&](Row at, int) {
      array<int>(sort_.row_slots)[at.row] = at.row;
      if (given_.weights) array<float>(sort_.row_weights)[at.row] = given_.weights[at.row];
    });
    for_real_rows(groups_.counters, [&](Row at, int column) {
      array<int>(input_.counters)[by_column(at, column)] = 0;
    });
    if (input_.hidden) return convert_real_rows();
    // GEMM1 takes one step from any row's scales to the next one's, which the given may not allow.
    for_real_rows(ceil_div(groups_.scales, BATCH), [&](Row at, int batch) {
      const auto column = [&](int b) { return min(batch * BATCH + b, groups_.scales - 1); };
      float scales[BATCH];
#pragma unroll
      for (int b = 0; b < BATCH; ++b) scales[b] = given_scale(at, column(b));
#pragma unroll
      for (int b = 0; b < BATCH; ++b) {
        array<float>(groups_.copied_scales)[by_column(at, column(b))] = scales[b];
      }
    });
  }

 private:
  __device__ static unsigned thread() { return blockIdx.x * SORT_THREADS + threadIdx.x; }
  __device__ static unsigned threads() { return gridDim.x * SORT_THREADS; }

  template <class T> __device__ T* array(int64_t offset) const {
    return at_offset<T>(workspace_, offset);
  }

  __device__ unsigned by_column(Row at, int column) const { return column * sort_.tokens + at.row; }

  __device__ void write_table(const TileTable& table, Layout::Sum tiles) const {
    for (int tile = thread(); tile < table.capacity; tile += threads()) {
      array<Band>(table.offset)[tile] = layout_.band(tiles, table.tile_tokens, tile);
    }
    if (thread() == 0) table.write_end(workspace_, layout_.total(tiles));
  }

  template <class Body> __device__ void for_real_rows(unsigned columns, Body body) const {
    const unsigned rows = layout_.total(Layout::ROWS);
    for (unsigned i = thread(); i < rows * columns; i += threads()) {
      body(layout_.real_row(i % rows), i / rows);
    }
  }

  __device__ float given_scale(Row at, int column) const {
    if (!given_.scales) return 1.0f;
    const int64_t index = at.expert * groups_.scale_expert +
                          (at.row - at.expert * groups_.capacity) * groups_.scale_row +
                          (groups_.packed ? column / 4 : column) * groups_.scale_column;
    const uint32_t word = static_cast<const uint32_t*>(given_.scales)[index];
    return groups_.packed ? from_e8m0(word >> column % 4 * 8 & 0xff) : __uint_as_float(word);
  }

  // Each half of a warp takes 128 channels of a row at a time.
  __device__ void convert_real_rows() const {
    const unsigned columns = ceil_div(input_.hidden, FP8_GROUP);
    const unsigned items = layout_.total(Layout::ROWS) * columns;
    for (unsigned first = thread() / 32 * 2; first < items; first += threads() / GROUP_LANES) {
      const unsigned item = first + thread() / GROUP_LANES % 2, column = item % columns;
      const unsigned channel = column * FP8_GROUP + thread() % GROUP_LANES * 8;
      const bool live = item < items && channel < input_.hidden;
      const Row at = layout_.real_row(min(item, items - 1) / columns);
      const uint4 raw = live ? load(input_.source, at.row, channel) : uint4{};
      store(input_.target, workspace_, decode(input_.source, raw, given_scale(at, column)),
            by_column(at, column), int64_t{at.row} * input_.hidden + channel, live);
    }
  }

  void* workspace_;
  const Sort& sort_;
  const Groups& groups_;
  const GroupTensors& given_;
  Layout layout_;
};

extern "C" __global__ void __launch_bounds__(SORT_THREADS, 3)
    tabulate(void* workspace, const __grid_constant__ Sort sort,
             const __grid_constant__ Groups groups, const __grid_constant__ GroupTensors given,
             const __grid_constant__ InputTensors hidden_states,
             const __grid_constant__ Input input) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  Tabulator(workspace, sort, groups, given, hidden_states, input).run();
}
