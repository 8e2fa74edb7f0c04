// Takes an output's sums to memory. Sixteen neighbouring threads have one weight row each.
#pragma once

#include "direct/share.cuh"
#include "direct/slots.cuh"
#include "gemm/activation.cuh"

namespace direct {

// It is made before the sums are, while the block waits for memory.
template <class C> class Result {
 public:
  __device__ Result(const Problem& problem, const Tensors& tensors, const Slot* local)
      : problem_(problem), tensors_(tensors), local_(local) {}

  __device__ void aim(Output output) {
    const int row = row_of(output);
    bool stores = row < problem_.weight_rows();
    int line = output.slot_or_token, channel = row;
    if constexpr (C::GEMM1) {
      stores &= weight_row(row, problem_.gated).half == problem_.up_first;
      line = local_[line].index, channel = problem_.order<C>().channel_of(row, problem_.gated);
    }
    offset_ = kept(stores ? line * problem_.channels + channel : NOWHERE);
  }

  // Only the rarer layers need to find the output again, so no register holds it.
  template <class Find> __device__ void store(float sum, int count, Find output) const {
    if (tensors_.bias) sum += bias(output(), count);
    if constexpr (C::GEMM1) {
      const Activation& f = problem_.activation;
      const float up = __shfl_xor_sync(0xffffu << (threadIdx.x & STRIP), sum, STRIP / 2);
      const auto expert = [&] { return local_[output().slot_or_token].expert; };
      sum = f.plain_swiglu ? Swiglu()(sum, up)
            : f.situ       ? Situ{f}(sum, up)
                           : AnyActivation(problem_, tensors_, expert())(sum, up);
    }
    if (offset_ != NOWHERE) static_cast<typename C::T*>(tensors_.out)[offset_] = sum;
  }

 private:
  static constexpr unsigned NOWHERE = UINT32_MAX;

  __device__ static int row_of(Output output) { return output.strip * STRIP + threadIdx.x % STRIP; }

  __device__ float bias(Output output, int count) const {
    const int row = row_of(output), whose = output.slot_or_token;
    if (row >= problem_.weight_rows()) return 0;
    if constexpr (C::GEMM1) return bias_of<C>(problem_, tensors_, local_[whose].expert, row);
    float sum = 0;
#pragma unroll 1
    for (const Slot* slot = local_; slot < local_ + count; ++slot) {
      if (slot->token != whose) continue;
      sum += slot->weight * bias_of<C>(problem_, tensors_, slot->expert, row);
    }
    return sum;
  }

  const Problem& problem_;
  const Tensors& tensors_;
  const Slot* local_;
  unsigned offset_;
};

}  // namespace direct
