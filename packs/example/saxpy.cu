// y = a * x + y.
#include <cuda_bf16.h>

// The names that pack.toml gives to the types.
using f32 = float;
using bf16 = __nv_bfloat16;

constexpr int THREADS = 256;

// A thread takes WIDTH elements, in one load.
template <class T, int WIDTH>
struct alignas(WIDTH * sizeof(T)) Vector {
  T values[WIDTH];
};

template <class T, int WIDTH>
__global__ void __launch_bounds__(THREADS)
    saxpy(const Vector<T, WIDTH>* x, Vector<T, WIDTH>* y, float a, long long n) {
  const long long i = 1ll * blockIdx.x * THREADS + threadIdx.x;
  if (i * WIDTH >= n) return;
  const auto from = x[i];
  auto to = y[i];
  for (int j = 0; j < WIDTH; ++j) {
    to.values[j] = T(a * float(from.values[j]) + float(to.values[j]));
  }
  y[i] = to;
}
