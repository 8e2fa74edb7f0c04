// Deals the tiles out to persistent blocks. After its first, each takes the next when it is ready.
// A tile's results do not depend on its block, and no block waits for one outside its cluster.
#pragma once

#include "hopper/early_rows.cuh"
#include "hopper/pipeline.cuh"

namespace hopper {

// One producer warp of a cluster claims the tiles, and posts them in each block's shared memory.
// Every role of a block reads all of its posts. None needs to free them, since the ring of stages
// keeps that warp from getting far ahead.
template <class C> class Queue {
  static_assert(C::STAGES + 3 <= POSTS);

 public:
  __device__ Queue(const Problem& problem, void* workspace) : table_(problem, workspace) {}

  // One whole warp calls this.
  __device__ static void init_barriers() {
    if (threadIdx.x % 32 < POSTS) posted(threadIdx.x).init(1);
    publish_barriers();
  }

  // The whole warp calls this. One warp of each block `deals`: one that fills the stages.
  __device__ bool next(Tile& tile, bool deals = false) {
    if (deals && blockIdx.x % C::CLUSTER == 0) deal();
    take(tile);
    return tile.rows != NO_MORE;
  }

  // The same for consumers.
  __device__ bool next_to_multiply(Tile& tile) {
    if (REPORTS<C> && !taken_ && !blockIdx.x && !threadIdx.x) announce_early_rows(table_);
    const bool turns_late = take(tile);
    if (REPORTS<C> && __any_sync(ALL_LANES, turns_late)) report_early_rows(table_, taken_ > 1);
    return tile.rows != NO_MORE;
  }

 private:
  // Says whether it is the block's first late tile.
  __device__ bool take(Tile& tile) {
    posted(taken_).wait(taken_ / POSTS % 2);
    int4 words;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(place(taken_++))
                 : "memory");
    tile = unpacked({words.x, words.y, words.z});
    return words.w;
  }

  __device__ void deal() {
    const unsigned lane = threadIdx.x % 32;
    unsigned work = blockIdx.x;
    if (taken_) {
      const unsigned claim = lane ? 0 : atomicAdd(&table_.end()->claimed, C::CLUSTER);
      work = gridDim.x + __shfl_sync(ALL_LANES, claim, 0);
    }
    const bool late = REPORTS<C> && work >= first_late_work(table_.all_work(), gridDim.x);
    const Tile tile = table_.find(work + lane % C::CLUSTER);
    if (lane < C::CLUSTER) post(lane, packed(tile), late && !was_late_);
    was_late_ = late;
    __syncwarp();
  }

  __device__ void post(int rank, int3 words, int turns_late) const {
    if constexpr (C::CLUSTER == 1) {
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(place(taken_)), "r"(words.x),
                   "r"(words.y), "r"(words.z), "r"(turns_late) : "memory");
      posted(taken_).arrive();
    } else {
      asm volatile(
          "{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %2;"
          "  mapa.shared::cluster.u32 barrier, %1, %2;"
          "  mbarrier.arrive.expect_tx.shared::cluster.b64 _, [barrier], 16;"
          "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
          "      [to], {%3, %4, %5, %6}, [barrier]; }"
          ::"r"(place(taken_)), "r"(posted(taken_).address), "r"(rank), "r"(words.x), "r"(words.y),
          "r"(words.z), "r"(turns_late) : "memory");
    }
  }

  __device__ static uint32_t start() {
    extern __shared__ __align__(1024) char shared[];
    return shared_address(shared) + Memory<C>::QUEUE;
  }
  __device__ static uint32_t place(unsigned turn) { return start() + turn % POSTS * 16; }
  __device__ static Barrier posted(unsigned turn) {
    return {start() + POSTS * 16 + turn % POSTS * 8};
  }

  Table<C> table_;
  unsigned taken_ = 0;
  bool was_late_ = false;
};

}  // namespace hopper
