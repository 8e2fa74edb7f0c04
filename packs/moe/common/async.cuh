// Hopper's asynchronous machinery: barriers in shared memory, TMA and clusters.
#pragma once

#include <cuda.h>

#include "common/ptx.cuh"

__device__ inline void prefetch(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

struct Barrier {
  uint32_t address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }

  // Waits for the phase of this parity to end. A new barrier counts as having ended phase 1.
  __device__ void wait(uint32_t parity) const {
    for (uint32_t done = 0; !done;) {
      asm volatile(
          "{ .reg .pred done; mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;"
          "  selp.u32 %0, 1, 0, done; }"
          : "=r"(done)
          : "r"(address), "r"(parity)
          : "memory");
    }
  }

  __device__ void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }

  __device__ void arrive_in_block(int cluster_rank) const {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address),
        "r"(cluster_rank)
        : "memory");
  }

  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  __device__ void arrive_when_copies_land() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // The same, for a thread that has also stored to shared memory, which only `arrive` publishes.
  __device__ void arrive_after_stores_and_copies() const {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address) : "memory");
    arrive();
  }
};

__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Orders ordinary and cp.async writes to shared memory before wgmma's reads.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ inline uint64_t l2_policy(bool read_once) {
  uint64_t once, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  return read_once ? once : normal;
}

__device__ inline void load_box(uint32_t to, const CUtensorMap& map, Barrier full, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4}], [%2];" ::"r"(to),
      "l"(&map), "r"(full.address), "r"(x), "r"(y)
      : "memory");
}

// Loads a box into the same place in each of the cluster's BLOCKS blocks.
template <int BLOCKS>
__device__ void load_box(uint32_t to, const CUtensorMap& map, Barrier full, const int (&at)[5],
                         uint64_t policy) {
#define LOAD_5D(MULTICAST, MASK)                                                                  \
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"      \
               MULTICAST ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6, %7}], [%2]," MASK " %8;"    \
               ::"r"(to), "l"(&map), "r"(full.address), "r"(at[0]), "r"(at[1]), "r"(at[2]),       \
               "r"(at[3]), "r"(at[4]), "l"(policy), "h"(uint16_t{(1 << BLOCKS) - 1}) : "memory")
  if constexpr (BLOCKS == 1) {
    LOAD_5D("", "");
  } else {
    LOAD_5D(".multicast::cluster", " %9,");
  }
#undef LOAD_5D
}

// True in one lane of a converged warp. The compiler knows that, and keeps TMA's operands uniform.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

template <int REGISTERS> __device__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> __device__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
