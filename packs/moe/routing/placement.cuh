// Takes a token's chosen experts to its slots on this rank: leaves out padding, finds each expert's
// place among the local ones, and adds the shared experts.
#pragma once

#include "common/numbers.cuh"
#include "common/ptx.cuh"
#include "routing/identity.cuh"

// Each may be null. All are read at every launch, so they may change between a graph's replays.
struct PlacementTensors {
  const bool* padding;      // for each token
  const int* token_count;   // the tokens from this one on are padding
  const int* expert_map;    // [experts, replicas]: a local index, or anything else
  const void* shared_gate;  // a logit for each token
  int* counts_out;          // for each of the experts; added to
};

struct Placement {
  int expert_offset;
  int shared;  // this many of the last local experts fill the last of each token's slots
  bool plain;  // nothing but `expert_offset` matters
  bool merge;  // a token's slots with one expert become one, since rows are too few for all
  int experts, replicas;
  FloatType gate_type;
};

struct PlacedSlot {
  int local;  // a local expert; or -1, or IDENTITY_ROW
  float weight;
};

class Placer {
 public:
  // `top_k` counts the shared experts too.
  __device__ Placer(const Placement& placement, const PlacementTensors& tensors, int top_k,
                    int local_experts)
      : placement_(placement), tensors_(tensors), top_k_(top_k), local_experts_(local_experts) {}

  __device__ int chosen() const { return top_k_ - placement_.shared; }

  __device__ bool is_real(int token) const {
    if (plain()) return true;
    const bool marked = tensors_.padding && tensors_.padding[token];
    return !marked & (!tensors_.token_count || token < *tensors_.token_count);
  }

  // The whole warp calls this. Lane j holds the j-th chosen expert: a global id, or anything else
  // to skip the slot. The last `identities` of all experts give back their input. `counts` may be
  // null, and otherwise gains one for each chosen expert.
  __device__ PlacedSlot place(int token, bool real, int64_t expert, float weight, int identities,
                              int* counts) const {
    const int lane = threadIdx.x % 32;
    uint64_t local = uint64_t(expert) - placement_.expert_offset;
    int no_row = -1;
    if (!plain()) {
      const int routed = local_experts_ - placement_.shared;
      const bool known = real && lane < chosen() && uint64_t(expert) < placement_.experts;
      if (known && counts) atomicAdd(counts + expert, 1);
      if (known && tensors_.expert_map) {
        local = tensors_.expert_map[expert * placement_.replicas + token % placement_.replicas];
      }
      if (!known || local >= routed) local = NOWHERE;
      if (lane >= chosen()) local = routed + lane - chosen(), weight = shared_weight(token);
      if (!real) local = NOWHERE, weight = 0;
      const bool identity = identities && known && expert >= placement_.experts - identities;
      const float own_weight = weight;
      if (identity) local = NOWHERE;
      if (placement_.merge) merge(local, weight);
      if (identity) no_row = IDENTITY_ROW, weight = own_weight;
    }
    return {local < local_experts_ ? int(local) : no_row, weight};
  }

 private:
  static constexpr uint64_t NOWHERE = UINT64_MAX;

  __device__ bool plain() const { return __builtin_expect(placement_.plain, true); }

  __device__ float shared_weight(int token) const {
    if (!tensors_.shared_gate) return 1.0f;
    const float logit = load_float(tensors_.shared_gate, placement_.gate_type, token);
    return __fdividef(1.0f, 1.0f + expf(-logit));
  }

  __device__ void merge(uint64_t& local, float& weight) const {
    const unsigned peers = __match_any_sync(ALL_LANES, int(local));
    float sum = 0;
#pragma unroll 1
    for (int j = 0; j < top_k_; ++j) {
      const float other = __shfl_sync(ALL_LANES, weight, j);
      if (peers >> j & 1) sum += other;
    }
    weight = sum;
    if (threadIdx.x % 32 != __ffs(peers) - 1) local = NOWHERE;
  }

  const Placement& placement_;
  const PlacementTensors& tensors_;
  int top_k_, local_experts_;
};
