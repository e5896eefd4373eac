// A thread block takes one row of logits. It reads the row once for the softmax's divisor, and once more, from the far
// end, which L2 still holds, to write softmax - one-hot in its place. A batch is loaded while the one before it is
// used.
#include <algorithm>

#include "device/functions.cuh"
#include "device/launch.cuh"
#include "device/pack.cuh"
#include "device/warp.cuh"
#include "fused.h"

namespace mamba3 {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kBatch = 4;  // packs that a thread has in flight

// The sum of exp(x - peak) over some logits x, of which none is above the peak.
struct Divisor {
  float peak = -3e38f, sum = 0;  // finite, so that a logit of -inf makes no NaN

  MAMBA3_DEVICE float share(float x) const { return fast_exp2((x - peak) * kLog2e); }

  MAMBA3_DEVICE void raise_peak(float to) {
    const float old = peak;
    peak = fmaxf(peak, to), sum *= share(old);
  }

  MAMBA3_DEVICE void merge_lanes() {
    float highest = peak;
#pragma unroll
    for (int step = 16; step > 0; step /= 2) highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, step));
    raise_peak(highest);
    sum = sum_lanes(sum);
  }
};

// One thread's packs of one row, a batch at a time.
template <Dtype D>
struct Logits {
  static constexpr int V = kWidestPack<D>;
  Element<D>* const row;
  const int width;
  const int batches = pieces<int>(width, kBatch * V * blockDim.x);
  Pack<D, V> packs[kBatch] = {};

  MAMBA3_DEVICE int column(int batch, int i) const { return V * ((kBatch * batch + i) * blockDim.x + threadIdx.x); }

  // L2 would drop what `load_once` reads before the second pass came.
  MAMBA3_DEVICE void load(int batch, int i) { packs[i].load(column(batch, i) < width, row + column(batch, i)); }

  // Calls body(column, logits) for each pack of the loaded batch, with -inf past the end of the row. The batch `next`
  // takes its place, if there is one.
  template <class Body>
  MAMBA3_DEVICE void each(int batch, int next, Body body) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int first = column(batch, i);
      float x[V];
      packs[i].get(x);
      if (next >= 0 && next < batches) load(next, i);
      if (MAMBA3_SELDOM(first + V > width)) {
#pragma unroll
        for (int v = 0; v < V; ++v) x[v] = first + v < width ? x[v] : -INFINITY;
      }
      body(first, x);
    }
  }
};

template <Dtype D>
__global__ void __launch_bounds__(kMostThreads, 1) cross_entropy_kernel(const __grid_constant__ CrossEntropy a) {
  constexpr int V = Logits<D>::V;
  __shared__ float2 shares[kMostThreads / 32];
  Logits<D> logits{elements<D>(a.logits, offset(a.logits, blockIdx.x)), a.width};
  const int64_t label = read(a.targets, blockIdx.x);
  const bool ignored = label == CrossEntropy::kIgnored, held = label >= 0 && label < a.width;
  const int target = held ? static_cast<int>(label) : -1;
  const float picked = held && threadIdx.x == 0 ? logits.row[target].get() : NAN;

  Divisor divisor;
#pragma unroll
  for (int i = 0; i < kBatch; ++i) logits.load(0, i);
  for (int batch = 0; batch < (ignored ? 0 : logits.batches); ++batch) {
    logits.each(batch, batch + 1, [&](int, const float (&x)[V]) {
      float highest = x[0];
#pragma unroll
      for (int v = 1; v < V; ++v) highest = fmaxf(highest, x[v]);
      divisor.raise_peak(highest);
#pragma unroll
      for (int v = 0; v < V; ++v) divisor.sum += divisor.share(x[v]);
    });
  }
  divisor.merge_lanes();
  if (lane() == 0) shares[warp()] = {divisor.peak, divisor.sum};
  __syncthreads();  // publishes the warps' shares, and orders the read of `picked` before the writes
  divisor = 32u * lane() < blockDim.x ? Divisor{shares[lane()].x, shares[lane()].y} : Divisor{};
  divisor.merge_lanes();
  if (threadIdx.x == 0) a.losses[blockIdx.x] = ignored ? 0 : divisor.peak - picked + logf(divisor.sum);
  if (a.scale == 0) return;

  const float factor = a.scale / divisor.sum;
  for (int batch = logits.batches - 1; batch >= 0; --batch) {  // the last one is still loaded
    logits.each(batch, ignored ? -1 : batch - 1, [&](int column, float (&x)[V]) {
#pragma unroll
      for (int v = 0; v < V; ++v)
        x[v] = ignored ? 0 : fmaf(divisor.share(x[v]), factor, column + v == target ? -a.scale : 0);
      store_streaming_if(column < a.width, reinterpret_cast<uint4*>(logits.row + column), Pack<D, V>::round(x));
    });
  }
}

}  // namespace

cudaError_t cross_entropy(const CrossEntropy& a, cudaStream_t stream) {
  return pick_dtype(a.logits.dtype, [&](auto dtype) {
    constexpr Dtype D = decltype(dtype)::value;
    const int threads = std::min(32 * pieces(a.width, 32 * kBatch * kWidestPack<D>), kMostThreads);
    return launch(cross_entropy_kernel<D>, a.rows, threads, 0, stream, a);
  });
}

}  // namespace mamba3
