// Prints what CUTLASS's own host code makes of the example GEMM's arguments, as JSON.
// A stand-in for the driver writes each tensor map's arguments to the output, so no GPU is needed.
#include <cuda.h>

#include <cstdio>
#include <cstring>
#include <new>

#include "gemm.cu"

static int maps = 0;

template <class T>
static void print(const T* items, unsigned count) {
  for (unsigned i = 0; i < count; ++i) printf("%s%lu", i ? ", " : "[", (unsigned long)items[i]);
  printf("], ");
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* base, const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  printf("%s[%d, %lu, ", maps ? ", " : "", type, (unsigned long)base);
  print(extents, rank), print(strides, rank - 1), print(box, rank);
  printf("%d]", swizzle);
  memset(map, 0, sizeof *map);
  map->opaque[0] = ++maps;
  return CUDA_SUCCESS;
}

int main(int, char** given) {
  using T = cutlass::bfloat16_t;
  using Kernel = Gemm<T>;
  const auto number = [&](int i) { return atol(given[i]); };
  const int m = number(1), n = number(2), k = number(3);
  Kernel::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  arguments.problem_shape = {m, n, k, 1};
  arguments.mainloop.ptr_A = (T*)number(4), arguments.mainloop.dA = {k, {}, 1l * m * k};
  arguments.mainloop.ptr_B = (T*)number(5), arguments.mainloop.dB = {k, {}, 1l * n * k};
  arguments.epilogue.ptr_D = (T*)number(6), arguments.epilogue.dD = {n, {}, 1l * m * n};
  arguments.epilogue.thread.alpha = atof(given[7]);
  printf("{\"maps\": [");
  static const Kernel::Params params = Kernel::to_underlying_arguments(arguments, nullptr);
  const dim3 grid = Kernel::get_grid_shape(params), block = Kernel::get_block_shape();
  printf("], \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], \"params\": \"", grid.x, grid.y,
         grid.z, block.x, block.y, block.z);
  for (size_t i = 0; i < sizeof params; ++i) printf("%02x", ((const unsigned char*)&params)[i]);
  printf("\"}\n");
}
