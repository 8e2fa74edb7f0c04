// Shares the work out among blocks, from the slots as they are.
#pragma once

#include "gemm/problem.cuh"

namespace direct {

constexpr int MAX_SLOTS = 32;  // one for each lane; pack.toml requires it

struct Slot {
  int index, token, expert;
  float weight;  // or 1, if the other product applies it
};

// This thread's slot, if there are that many.
struct Choice {
  int64_t id;
  float weight;
};

__device__ inline Choice load_choice(const Problem& problem, const Tensors& tensors) {
  const Slots& slots = problem.slots;
  const int index = threadIdx.x;
  Choice choice{-1, 1.0f};
  if (index < slots.tokens * problem.top_k) {
    choice.id = load_id(at_offset<void>(tensors.ids, slots.ids_offset), slots.id_bytes, index);
    if (problem.scale_rows) {
      const void* weights = at_offset<void>(tensors.slot_weights, slots.weights_offset);
      choice.weight = load_float(weights, slots.weights_type, index);
    }
  }
  return choice;
}

// Lists the slots whose experts are here, in order, and returns their number.
__device__ inline int list_local(Slot* local, Choice choice, const Problem& problem) {
  const int index = threadIdx.x;
  const uint64_t expert = uint64_t(choice.id) - problem.slots.expert_offset;
  const bool here = expert < problem.slots.local_experts;
  const unsigned before = __ballot_sync(ALL_LANES, here) & ((1u << index % 32) - 1);
  if (here) local[__popc(before)] = {index, index / problem.top_k, int(expert), choice.weight};
  // The second step shows the compiler that the whole warp has one number.
  return __reduce_max_sync(ALL_LANES, __syncthreads_count(here));
}

struct Step {
  Slot slot;
  int strip, k_step, output;
};

// A block's share of the work. An output is a strip of one slot's channels, or in the second
// product of one token's. Steps come in the order of their outputs.
template <class C> class Share {
 public:
  __device__ Share(const Problem& problem, const Slot* local, int count)
      : local_(local),
        count_(count),
        tokens_(problem.slots.tokens),
        k_steps_(C::k_steps(problem)),
        strips_(ceil_div(problem.weight_rows(), STRIP)) {
    const unsigned all = C::GEMM1 ? count * strips_ : strips_;
    first_ = all * blockIdx.x / gridDim.x;
    own_ = all * (blockIdx.x + 1) / gridDim.x - first_;
  }

  __device__ int steps() const { return own_ * (C::GEMM1 ? 1 : count_) * k_steps_; }
  __device__ int outputs() const { return own_ * (C::GEMM1 ? 1 : tokens_); }

  __device__ Step step(unsigned index) const {
    const int item = index / k_steps_, k_step = index % k_steps_;
    if constexpr (C::GEMM1) return {slot_of(item), strip_of(item), k_step, item};
    const Slot slot = local_[item % count_];
    const int strip = item / count_;
    return {slot, int(first_) + strip, k_step, strip * int(tokens_) + slot.token};
  }

  __device__ int strip_of(unsigned output) const {
    return C::GEMM1 ? (first_ + output) % strips_ : first_ + output / tokens_;
  }
  __device__ Slot slot_of(unsigned output) const { return local_[(first_ + output) / strips_]; }
  __device__ int token_of(unsigned output) const { return output % tokens_; }

 private:
  const Slot* local_;
  unsigned count_, tokens_, k_steps_, strips_, first_, own_;
};

}  // namespace direct
