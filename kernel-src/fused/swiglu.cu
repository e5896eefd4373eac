// a silu(b), where a and b are the halves of a row. A thread takes one pack of each half.
#include "device/dependent_launch.cuh"
#include "device/functions.cuh"
#include "device/pack.cuh"
#include "fused.h"

namespace mamba3 {
namespace {

constexpr int kGateThreads = 128;

template <Dtype D, int V, bool Backward>
__global__ void __launch_bounds__(kGateThreads) swiglu_kernel(const __grid_constant__ Swiglu s, int row_blocks) {
  await_primary();
  const int row = blockIdx.x / row_blocks, column = V * (blockIdx.x % row_blocks * kGateThreads + threadIdx.x);
  if (column >= s.width) return;
  const auto at = [&](const Values& t, int half) { return elements<D>(t, offset(t, row) + half * s.width + column); };
  Pack<D, V> packs[3];
  packs[0].load_once(true, at(s.x, 0)), packs[1].load_once(true, at(s.x, 1));
  if (Backward) packs[2].load_once(true, at(s.dresult, 0));
  float a[V], b[V], result[V], dresult[V];
  packs[0].get(a), packs[1].get(b);
#pragma unroll
  for (int v = 0; v < V; ++v) result[v] = a[v] * silu(b[v]);
  if constexpr (Backward) {
    packs[2].get(dresult);
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const float da = dresult[v] * silu(b[v]);
      b[v] = dresult[v] * a[v] * silu_slope(b[v], sigmoid(b[v])), a[v] = da;
    }
    Pack<D, V>::store(true, at(s.dx, 0), a), Pack<D, V>::store(true, at(s.dx, 1), b);
  }
  Pack<D, V>::store(s.result.data, at(s.result, 0), result);
}

template <bool Backward>
cudaError_t launch_swiglu(const Swiglu& s, cudaStream_t stream) {
  return pick_dtype(s.x.dtype, [&](auto dtype) {
    constexpr Dtype D = decltype(dtype)::value;
    constexpr int V = kWidestPack<D>;
    const bool aligned = s.width % V == 0 && fits_packs(s.x, 1, V) && fits_packs(s.result, 1, V) &&
                         fits_packs(s.dresult, 1, V) && fits_packs(s.dx, 1, V);
    const int row_blocks = pieces(s.width, kGateThreads * (aligned ? V : 1));
    const int64_t blocks = s.rows * row_blocks;
    return aligned ? launch_dependent<swiglu_kernel<D, V, Backward>>(blocks, kGateThreads, 0, stream, s, row_blocks)
                   : launch_dependent<swiglu_kernel<D, 1, Backward>>(blocks, kGateThreads, 0, stream, s, row_blocks);
  });
}

}  // namespace

cudaError_t swiglu(const Swiglu& a, cudaStream_t stream) { return launch_swiglu<false>(a, stream); }
cudaError_t swiglu_backward(const Swiglu& a, cudaStream_t stream) { return launch_swiglu<true>(a, stream); }

}  // namespace mamba3
