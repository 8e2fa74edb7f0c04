enum class Mode { first, second };

struct Options {
  Mode mode;
  float by[2];
  const float* bias;
};

template <class T>
__global__ void __launch_bounds__(64) scale(T* x, Options options) {
  const float by = options.mode == Mode::first ? options.by[0] : options.by[1];
  x[threadIdx.x] = x[threadIdx.x] * by + (options.bias ? *options.bias : 0);
}
