// y = a * x + y. Each attribute in pack.toml arrives as a VARIANT_ macro.
#include <cuda_bf16.h>

using f32 = float;
using bf16 = __nv_bfloat16;
using T = VARIANT_DTYPE;

constexpr int THREADS = 256;

// A thread takes VARIANT_WIDTH elements, in one load.
struct alignas(VARIANT_WIDTH * sizeof(T)) Vector {
  T values[VARIANT_WIDTH];
};

extern "C" __global__ void __launch_bounds__(THREADS)
    saxpy(const Vector* x, Vector* y, float a, long long n) {
  const long long i = 1ll * blockIdx.x * THREADS + threadIdx.x;
  if (i * VARIANT_WIDTH >= n) return;
  const Vector from = x[i];
  Vector to = y[i];
  for (int j = 0; j < VARIANT_WIDTH; ++j) {
    to.values[j] = T(a * float(from.values[j]) + float(to.values[j]));
  }
  y[i] = to;
}
