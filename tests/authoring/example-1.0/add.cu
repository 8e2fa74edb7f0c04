// out = a + b.
extern "C" __global__ void __launch_bounds__(256)
    add(const float* a, const float* b, float* out, int n) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = a[i] + b[i];
}
