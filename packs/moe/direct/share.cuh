// Shares the work out among blocks, from the number of slots whose experts are here.
#pragma once

#include "gemm/problem.cuh"

namespace direct {

// An output is a strip of one slot's channels, or in the second product of one token's.
struct Output {
  int strip, slot_or_token;
};

// Outputs are numbered within their block. In the second product, the slot's token is yet to be
// added to `output`.
struct Step {
  int slot, strip, k_step, output;
};

// A block's share of the work. Steps come in the order of their outputs.
template <class C> class Share {
 public:
  __device__ Share(const Problem& problem, int count)
      : count_(count),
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
    if constexpr (C::GEMM1) return {output(item).slot_or_token, output(item).strip, k_step, item};
    const int strip = item / count_;
    return {int(item % count_), int(first_) + strip, k_step, strip * int(tokens_)};
  }

  __device__ Output output(unsigned index) const {
    const unsigned item = first_ + index;
    if constexpr (C::GEMM1) return {int(item % strips_), int(item / strips_)};
    return {int(first_ + index / tokens_), int(index % tokens_)};
  }

 private:
  unsigned count_, tokens_, k_steps_, strips_, first_, own_;
};

}  // namespace direct
