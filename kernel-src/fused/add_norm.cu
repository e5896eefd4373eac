// A thread block takes one row, and keeps it in registers.
#include "device/launch.cuh"
#include "device/vec2.cuh"
#include "device/warp.cuh"
#include "fused.h"

namespace mamba3 {
namespace {

constexpr int kVec2s = 4;  // a thread
constexpr int kMostThreads = AddNorm::kWidest / 2 / kVec2s;

MAMBA3_DEVICE float sum_block(float x, float* shares) {
  x = sum_lanes(x);
  if (lane() == 0) shares[warp()] = x;
  __syncthreads();  // publishes the warps' shares
  return sum_lanes(32u * lane() < blockDim.x ? shares[lane()] : 0);
}

__global__ void __launch_bounds__(kMostThreads) add_norm_kernel(const __grid_constant__ AddNorm a) {
  __shared__ float shares[2][kMostThreads / 32];
  const auto row = [&](const Values& t) { return Vec2View(t, offset(t, blockIdx.x)); };
  const auto column = [&](int i) { return static_cast<int>(2 * (threadIdx.x + i * blockDim.x)); };
  const Vec2View x = row(a.x), residual = row(a.residual), weight(a.weight, 0), bias(a.bias, 0);
  uint2 loaded[kVec2s][4] = {};
#pragma unroll
  for (int i = 0; i < kVec2s; ++i) {
    const int at = min(column(i), a.width - 2);
    loaded[i][0] = x.load(at), loaded[i][1] = weight.load(at);
    if (a.residual.data) loaded[i][2] = residual.load(at);
    if (a.bias.data) loaded[i][3] = bias.load(at);
  }

  float2 total[kVec2s];
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kVec2s; ++i) {
    const float2 own = x.numbers(loaded[i][0]), earlier = residual.numbers(loaded[i][2]);
    total[i] = {own.x + earlier.x, own.y + earlier.y};
    if (column(i) < a.width) row(a.total).store(total[i], column(i)), sum += total[i].x + total[i].y;
  }
  const float mean = a.rms ? 0 : sum_block(sum, shares[0]) / a.width;
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kVec2s; ++i) {
    total[i] = {total[i].x - mean, total[i].y - mean};
    if (column(i) < a.width) squares += total[i].x * total[i].x + total[i].y * total[i].y;
  }
  const float factor = fast_rsqrt(sum_block(squares, shares[1]) * fast_reciprocal(a.width) + a.eps);
#pragma unroll
  for (int i = 0; i < kVec2s; ++i) {
    const float2 w = weight.numbers(loaded[i][1]), b = bias.numbers(loaded[i][3]);
    const float2 normed = {total[i].x * factor * w.x + b.x, total[i].y * factor * w.y + b.y};
    if (column(i) < a.width) row(a.normed).store(normed, column(i));
  }
}

}  // namespace

cudaError_t add_norm(const AddNorm& a, cudaStream_t stream) {
  constexpr int kWarpWidth = 32 * 2 * kVec2s;
  return launch(add_norm_kernel, a.rows, (a.width + kWarpWidth - 1) / kWarpWidth * 32, 0, stream, a);
}

}  // namespace mamba3
