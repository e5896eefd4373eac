// A thread block keeps one row in its registers. With u the total less its mean, r its inverse RMS, and g the gradient
// at u r, the gradient at the total is r (g - mean(g) - u r^2 mean(g u)). An RMS norm subtracts neither mean.
#include <algorithm>

#include "device/dependent_launch.cuh"
#include "device/vec4.cuh"
#include "device/warp.cuh"
#include "fused.h"
#include "fused/prefetch.cuh"

namespace mamba3 {
namespace {

constexpr int kVec4s = 2;  // a thread
constexpr int kMostThreads = Norm::kWidest / 4 / kVec4s;

constexpr int row_threads(const Norm& n) { return 32 * pieces(n.width, 32 * 4 * kVec4s); }
MAMBA3_DEVICE int column(int i) { return 4 * (threadIdx.x + i * blockDim.x); }

using Shares = float2[kMostThreads / 32];

// Two sums over the block, in all of its threads. `shares` must not be those of the sum before.
MAMBA3_DEVICE float2 sum_block(float2 x, Shares& shares) {
  x = {sum_lanes(x.x), sum_lanes(x.y)};
  if (lane() == 0) shares[warp()] = x;
  __syncthreads();  // publishes the warps' shares
  x = 32u * lane() < blockDim.x ? shares[lane()] : float2{};
  return {sum_lanes(x.x), sum_lanes(x.y)};
}

MAMBA3_DEVICE float sum_own(const Vec4 (&x)[kVec4s]) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4 * kVec4s; ++i) sum += x[i / 4][i % 4];
  return sum;
}

MAMBA3_DEVICE float dot_own(const Vec4 (&x)[kVec4s], const Vec4 (&y)[kVec4s]) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4 * kVec4s; ++i) sum = fmaf(x[i / 4][i % 4], y[i / 4][i % 4], sum);
  return sum;
}

// The zeros past the end of the row stay.
MAMBA3_DEVICE void subtract_mean(const Norm& n, Vec4 (&x)[kVec4s], float sum) {
  const float mean = sum / n.width;
#pragma unroll
  for (int i = 0; i < 4 * kVec4s; ++i) x[i / 4][i % 4] -= column(i / 4) + i % 4 < n.width ? mean : 0;
}

MAMBA3_DEVICE float inverse_rms(const Norm& n, float squares) {
  return fast_rsqrt(fmaf(squares, fast_reciprocal(n.width), n.eps));
}

template <bool Aligned>
__global__ void __launch_bounds__(kMostThreads) add_norm_kernel(const __grid_constant__ AddNorm a) {
  __shared__ Shares shares[2];
  start_dependents();
  if (blockIdx.x == 0) prefetch_row(a.weight, a.width);
  await_primary();
  using Row = Vec4Row<Aligned>;
  const Row x(a.x, blockIdx.x, a.width), residual(a.residual, blockIdx.x, a.width);
  const Row weight(a.weight, 0, a.width), bias(a.bias, 0, a.width);
  uint4 loaded[kVec4s][4];
#pragma unroll
  for (int i = 0; i < kVec4s; ++i) {
    loaded[i][0] = x.load(column(i)), loaded[i][1] = residual.load(column(i));
    loaded[i][2] = weight.load(column(i)), loaded[i][3] = bias.load(column(i));
  }

  Vec4 u[kVec4s];
#pragma unroll
  for (int i = 0; i < kVec4s; ++i) {
    const Vec4 own = x.numbers(loaded[i][0]), earlier = residual.numbers(loaded[i][1]);
#pragma unroll
    for (int e = 0; e < 4; ++e) u[i][e] = own[e] + earlier[e];
    Row(a.total, blockIdx.x, a.width).store(u[i], column(i));
  }
  if (!a.rms) subtract_mean(a, u, sum_block({sum_own(u), 0}, shares[0]).x);
  const float r = inverse_rms(a, sum_block({dot_own(u, u), 0}, shares[1]).x);
#pragma unroll
  for (int i = 0; i < kVec4s; ++i) {
    const Vec4 w = weight.numbers(loaded[i][2]), b = bias.numbers(loaded[i][3]);
#pragma unroll
    for (int e = 0; e < 4; ++e) u[i][e] = fmaf(u[i][e] * r, w[e], b[e]);
    Row(a.normed, blockIdx.x, a.width).store(u[i], column(i));
  }
}

MAMBA3_DEVICE void store_part(const Partials& partials, const Vec4 (&sums)[kVec4s]) {
#pragma unroll
  for (int i = 0; i < 4 * kVec4s; ++i) {
    const int at = column(i / 4) + i % 4;
    if (at < partials.size) partials.data[int64_t{blockIdx.x} * partials.size + at] = sums[i / 4][i % 4];
  }
}

// A block takes every gridDim.x-th row, and adds up its part of the parameters' gradients. A Plain norm is an RMS norm
// without a bias.
template <bool Aligned, bool Plain>
__global__ void __launch_bounds__(kMostThreads) add_norm_backward_kernel(const __grid_constant__ AddNormGradients a) {
  __shared__ Shares shares[2];
  await_primary();
  using Row = Vec4Row<Aligned>;
  Vec4 dweight[kVec4s] = {}, dbias[kVec4s] = {};
  int turn = 0;
#pragma unroll 1
  for (int64_t row = blockIdx.x; row < a.rows; row += gridDim.x) {
    const Row total(a.total, row, a.width), dnormed(a.dnormed, row, a.width), dtotal(a.dtotal, row, a.width);
    const Row weight(a.weight, 0, a.width);
    uint4 loaded[kVec4s][3];
#pragma unroll
    for (int i = 0; i < kVec4s; ++i) {
      loaded[i][0] = total.load(column(i)), loaded[i][1] = dnormed.load(column(i));
      loaded[i][2] = dtotal.load(column(i));
    }

    Vec4 u[kVec4s], dy[kVec4s], g[kVec4s];
#pragma unroll
    for (int i = 0; i < kVec4s; ++i) {
      g[i] = weight.read(column(i)), u[i] = total.numbers(loaded[i][0]), dy[i] = dnormed.numbers(loaded[i][1]);
#pragma unroll
      for (int e = 0; e < 4; ++e) g[i][e] *= dy[i][e];
    }
    if (!Plain && !a.rms) {
      const float2 sums = sum_block({sum_own(u), sum_own(g)}, shares[turn ^= 1]);
      subtract_mean(a, u, sums.x), subtract_mean(a, g, sums.y);
    }
    const float2 sums = sum_block({dot_own(u, u), dot_own(g, u)}, shares[turn ^= 1]);
    const float r = inverse_rms(a, sums.x), along = sums.y * r * fast_reciprocal(a.width);

#pragma unroll
    for (int i = 0; i < kVec4s; ++i) {
      Vec4 dx = dtotal.numbers(loaded[i][2]);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const float normed = u[i][e] * r;
        dx[e] = fmaf(r, fmaf(-normed, along, g[i][e]), dx[e]);
        dweight[i][e] = fmaf(dy[i][e], normed, dweight[i][e]), dbias[i][e] += dy[i][e];
      }
      Row(a.dx, row, a.width).store(dx, column(i)), Row(a.dresidual, row, a.width).store(dx, column(i));
    }
  }
  store_part(a.dweight, dweight);
  if (!Plain) store_part(a.dbias, dbias);
}

template <bool Aligned, bool Plain>
cudaError_t launch_backward(const AddNormGradients& g, cudaStream_t stream) {
  return launch_dependent<add_norm_backward_kernel<Aligned, Plain>>(g.parts, row_threads(g), 0, stream, g);
}

}  // namespace

cudaError_t add_norm(const AddNorm& a, cudaStream_t stream) {
  const bool aligned = fit_vec4s(a.width, a.x, a.residual, a.weight, a.bias, a.normed, a.total);
  return aligned ? launch_dependent<add_norm_kernel<true>>(a.rows, row_threads(a), 0, stream, a)
                 : launch_dependent<add_norm_kernel<false>>(a.rows, row_threads(a), 0, stream, a);
}

// As many blocks as the card holds at once.
int add_norm_parts(const Norm& n, int processors) {
  constexpr int kMostBlocksPerSm = 16;
  return std::min<int64_t>(processors * std::min(kMostThreads / row_threads(n), kMostBlocksPerSm), n.rows);
}

cudaError_t add_norm_backward(const AddNormGradients& g, cudaStream_t stream) {
  const bool aligned = fit_vec4s(g.width, g.total, g.weight, g.dnormed, g.dtotal, g.dx, g.dresidual);
  const auto start = !aligned                 ? launch_backward<false, false>
                     : g.rms && !g.dbias.data ? launch_backward<true, true>
                                              : launch_backward<true, false>;
  const cudaError_t error = start(g, stream);
  return error == cudaSuccess ? sum_parameters({{g.dweight, g.dbias}}, stream) : error;
}

}  // namespace mamba3
