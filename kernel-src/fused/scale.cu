// A vector times a float32 number on the device. torch has no vectorised kernel for a factor of another dtype.
#include "device/launch.cuh"
#include "device/vec4.cuh"
#include "fused.h"

namespace mamba3 {
namespace {

constexpr int kThreads = 256;
constexpr int kVec4s = 4;  // that a thread has in flight
constexpr int kBlockElements = 4 * kVec4s * kThreads;

template <bool Aligned>
__global__ void __launch_bounds__(kThreads) scale_kernel(const __grid_constant__ Scale a) {
  const int64_t first = int64_t{blockIdx.x} * kBlockElements;
  const int width = a.size - first < kBlockElements ? static_cast<int>(a.size - first) : kBlockElements;
  const Vec4Row<Aligned> x(a.x, 0, width, first), result(a.result, 0, width, first);
  const auto column = [](int i) { return static_cast<int>(4 * (i * kThreads + threadIdx.x)); };
  uint4 loaded[kVec4s];
#pragma unroll
  for (int i = 0; i < kVec4s; ++i) loaded[i] = x.load(column(i));
  const float factor = *a.factor;
#pragma unroll
  for (int i = 0; i < kVec4s; ++i) {
    Vec4 product = x.numbers(loaded[i]);
#pragma unroll
    for (int e = 0; e < 4; ++e) product[e] *= factor;
    result.store(product, column(i));
  }
}

}  // namespace

cudaError_t scale(const Scale& a, cudaStream_t stream) {
  if (a.size == 0) return cudaSuccess;
  const bool aligned = fit_vec4s(static_cast<int>(a.size % kBlockElements), a.x, a.result);
  return launch(aligned ? scale_kernel<true> : scale_kernel<false>, pieces(a.size, kBlockElements), kThreads, 0, stream,
                a);
}

}  // namespace mamba3
