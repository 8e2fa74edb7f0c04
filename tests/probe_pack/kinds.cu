// Kernels as an author would write them, whose signatures come from the compiler.
#include <cooperative_groups.h>
#include <cuda_bf16.h>

enum class Mode : short { off = -1, slow = 3, fast = 7 };

struct Pair {
  const float* from;
  float* to;
};

struct Kinds {
  char tag;
  Mode mode;
  int grid[2][3];
  union {
    int whole;
    float real;
  } either;
  unsigned low : 3;
  int high : 9;
  Pair pairs[2];
};

__global__ void __launch_bounds__(1) kinds(Kinds k, double* out) {
  out[0] = k.tag, out[1] = int(k.mode), out[2] = k.grid[1][2], out[3] = k.either.real;
  out[4] = k.low, out[5] = k.high;
  if (k.pairs[1].to) *k.pairs[1].to = *k.pairs[1].from;
}

namespace probe {
template <class T, int WIDTH>
__global__ void fill(T* out, const T* x, float add, int n) {
  const int first = (blockIdx.x * blockDim.x + threadIdx.x) * WIDTH;
  for (int i = first; i < min(n, first + WIDTH); ++i) out[i] = T(float(x[i]) + add);
}

__constant__ int table[4] = {1, 2, 3, 4};
}  // namespace probe

__global__ void __launch_bounds__(256) geometry(unsigned* out) {
  out[0] = blockDim.x, out[1] = blockDim.y;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(out[2]));
#if __CUDA_ARCH__ >= 900
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(out[3]));
#endif
}

__global__ void __launch_bounds__(32) together(int* counts) {
  atomicAdd(&counts[0], 1);
  cooperative_groups::this_grid().sync();
  atomicMin(&counts[1], *static_cast<volatile int*>(counts));
}

__device__ int total[4];

__global__ void __launch_bounds__(4) variables() { total[threadIdx.x] += probe::table[threadIdx.x]; }
