// A thread block takes one row of logits, which in decoding are still in L2.
#include <algorithm>

#include "device/dependent_launch.cuh"
#include "device/pack.cuh"
#include "device/warp.cuh"
#include "fused.h"

namespace mamba3 {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kBatch = 8;  // packs that a thread has in flight

// The first of the highest logits so far. A NaN counts as +inf in the column kNone, which wins every tie.
struct Peak {
  float logit = -INFINITY;
  int column = Argmax::kNone;

  MAMBA3_DEVICE void merge_lanes() {
#pragma unroll
    for (int step = 16; step > 0; step /= 2) {
      const Peak other{__shfl_xor_sync(kAllLanes, logit, step), __shfl_xor_sync(kAllLanes, column, step)};
      if (other.logit > logit || (other.logit == logit && other.column < column)) *this = other;
    }
  }
};

template <Dtype D, int V>
__global__ void __launch_bounds__(kMostThreads, 1) argmax_kernel(const __grid_constant__ Argmax a) {
  __shared__ float logits[kMostThreads / 32];
  __shared__ int columns[kMostThreads / 32];
  await_primary();
  const Element<D>* const row = elements<D>(a.logits, offset(a.logits, blockIdx.x));
  const int whole = a.width / V * V, step = V * blockDim.x;
  Peak peak;
  bool nan = false;
  const auto see = [&](float logit, int column) {
    nan |= logit != logit;
    if (logit > peak.logit) peak = {logit, column};
  };
#pragma unroll 1
  for (int first = V * threadIdx.x; first < whole; first += kBatch * step) {
    Pack<D, V> packs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) packs[i].load_once(first + i * step < whole, row + first + i * step);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * step >= whole) break;
      float x[V];
      packs[i].get(x);
#pragma unroll
      for (int v = 0; v < V; ++v) see(x[v], first + i * step + v);
    }
  }
  if (const int column = whole + threadIdx.x; column < a.width) see(row[column].get(), column);
  if (nan) peak = {INFINITY, Argmax::kNone};

  peak.merge_lanes();
  if (lane() == 0) logits[warp()] = peak.logit, columns[warp()] = peak.column;
  __syncthreads();  // publishes the warps' peaks
  if (warp() != 0) return;
  peak = 32u * lane() < blockDim.x ? Peak{logits[lane()], columns[lane()]} : Peak{};
  peak.merge_lanes();
  if (lane() == 0) a.columns[blockIdx.x] = peak.column;
}

}  // namespace

cudaError_t argmax(const Argmax& a, cudaStream_t stream) {
  return pick_dtype(a.logits.dtype, [&](auto dtype) {
    constexpr Dtype D = decltype(dtype)::value;
    constexpr int V = kWidestPack<D>;
    const int threads = std::min(kMostThreads, 32 * pieces(a.width, 32 * V));
    return fits_packs(a.logits, 1, V) ? launch_dependent<argmax_kernel<D, V>>(a.rows, threads, 0, stream, a)
                                      : launch_dependent<argmax_kernel<D, 1>>(a.rows, threads, 0, stream, a);
  });
}

}  // namespace mamba3
