// Finds the slots whose experts are here. Every block of the first product routes for itself, which
// is quicker than waiting for a kernel that does. One of them leaves the result for the second.
#pragma once

#include "gemm/problem.cuh"
#include "routing/placement.cuh"
#include "routing/rule.cuh"

namespace direct {

// pack.toml states both.
constexpr int MAX_SLOTS = 32;  // one for each lane
constexpr int EXPERTS_PER_LANE = 8;

// Either logits, or ids and weights.
struct ChoiceTensors {
  const void *logits, *bias;
  const void *ids, *slot_weights;
  void* ids_out;
};

struct Choices {
  int id_bytes;
  FloatType weights_type;
  int64_t ids_offset, weights_offset;  // bytes
  Placement placement;
  Rule rule;
};

struct alignas(16) Slot {
  int index, token, expert;
  float weight;  // or 1, if the other product applies it
};

// The whole block calls each of the next two, which put all slots in `local`. They say whether
// this thread has seen one that is not here.
template <int WARPS>
__device__ bool choose_slots(Slot* local, const Choices& choices, const ChoiceTensors& given,
                             const PlacementTensors& placing, const Problem& problem,
                             void* workspace) {
  const Slots& slots = problem.slots;
  const Placer placer(choices.placement, placing, problem.top_k, slots.local_experts);
  const Router<EXPERTS_PER_LANE, Usual> router(given.logits, given.bias, choices.rule,
                                               placer.chosen(), {});
  const int lane = threadIdx.x % 32;
  const bool reports = blockIdx.x == 0;  // it has the smallest share
  bool gaps = false;
#pragma unroll 1
  for (int token = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); token < slots.tokens;
       token += WARPS) {
    wait_for_previous_kernel();  // here, so that what the tokens share is worked out before it
    router.prefetch_bias();
    const bool real = placer.is_real(token);
    int64_t expert;
    float weight = 1.0f;
    if (given.logits) {
      const auto choice = router.choose(token);
      expert = choice.expert;
      if (reports || problem.scale_rows) weight = router.weigh(token, choice);
      if (reports && lane < placer.chosen()) {
        router.store_id(given.ids_out, token, real ? choice.expert : -1);
      }
    } else {
      const int index = token * placer.chosen() + min(lane, placer.chosen() - 1);
      expert = load_id(at_offset<void>(given.ids, choices.ids_offset), choices.id_bytes, index);
      weight = load_float(at_offset<void>(given.slot_weights, choices.weights_offset),
                          choices.weights_type, index);
    }
    const PlacedSlot slot =
        placer.place(token, real, expert, weight, 0, reports ? placing.counts_out : nullptr);
    if (const int index = token * problem.top_k + lane; lane < problem.top_k) {
      local[index] = {index, token, slot.local, problem.scale_rows ? slot.weight : 1.0f};
      gaps |= slot.local < 0;
      if (reports) {
        at_offset<Slot>(workspace, slots.chosen)[index] = {index, token, slot.local, slot.weight};
        // The second product reads this before the first has ended.
        asm volatile("fence.acq_rel.gpu;" ::: "memory");
      }
    }
  }
  return gaps;
}

__device__ inline bool load_slots(Slot* local, const Problem& problem, const void* workspace) {
  if (threadIdx.x >= problem.slots.tokens * problem.top_k) return false;
  const int4 slot = __ldcg(at_offset<int4>(workspace, problem.slots.chosen) + threadIdx.x);
  local[threadIdx.x] = {slot.x, slot.y, slot.z, problem.scale_rows ? __int_as_float(slot.w) : 1.0f};
  return slot.z < 0;
}

// The whole block calls this. It keeps the slots that are here, in order, and gives their number.
__device__ inline int close_gaps(Slot* local, int all) {
  const int lane = threadIdx.x % 32;
  const Slot own = lane < all ? local[lane] : Slot{0, 0, -1};
  const unsigned here = __ballot_sync(ALL_LANES, own.expert >= 0);
  __syncthreads();
  if (threadIdx.x < 32 && own.expert >= 0) local[__popc(here & ((1u << lane) - 1))] = own;
  return __popc(here);
}

}  // namespace direct
