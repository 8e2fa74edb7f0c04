// The functions between the two GEMMs. Each takes a channel's gate and up.
#pragma once

#include "gemm/problem.cuh"

struct Swiglu {
  __device__ float operator()(float gate, float up) const {
    return gate * quick_sigmoid(gate) * up;
  }
};

// Kimi K3's. As a branch of AnyActivation it would make the large tiles spill.
struct Situ {
  const Activation& f;

  __device__ float operator()(float gate, float up) const {
    return f.p0 * quick_tanh(f.alpha * gate) * quick_sigmoid(gate) * quick_tanh(f.beta * up);
  }

  // Its relative error is at most 2^-11, like the rounding of an FP16 result.
  __device__ static float quick_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
};

// Whatever else the problem's Activation describes. With no gate, the channel is `gate`.
class AnyActivation {
 public:
  __device__ AnyActivation(const Problem& problem, const Tensors& tensors, int expert)
      : problem_(problem) {
    const float unit = unit_of(tensors, expert);
    alpha_ = tensors.alphas ? tensors.alphas[expert] : problem.activation.alpha;
    beta_ = tensors.betas ? tensors.betas[expert] * unit : problem.activation.beta;
    limit_ = tensors.limits ? tensors.limits[expert] * unit : problem.activation.limit;
  }

  __device__ float operator()(float gate, float up) const {
    const Activation& f = problem_.activation;
    const float g = at_most(gate, limit_ + f.gate_headroom), t = alpha_ * g;
    const float s = fminf(t * t, 36.0f);  // every sigmoid here has saturated by |t| = 6
    const float p = f.p0 + s * (f.p1 + s * (f.p2 + s * (f.p3 + s * f.p4)));
    const float u = at_least(at_most(up, limit_), -limit_) + beta_;
    return g * quick_sigmoid(t * p) * (problem_.gated ? u : f.squared ? g : 1.0f);
  }

 private:
  const Problem& problem_;
  float alpha_, beta_, limit_;
};
