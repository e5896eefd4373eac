// The first half of a row times silu of the second. A thread block takes a run of one row's columns.
#include "device/functions.cuh"
#include "device/launch.cuh"
#include "device/vec2.cuh"
#include "fused.h"

namespace mamba3 {
namespace {

constexpr int kGateThreads = 128;
constexpr int kVec2s = 4;  // a thread
constexpr int kBlockWidth = 2 * kVec2s * kGateThreads;

__global__ void __launch_bounds__(kGateThreads) swiglu_kernel(const __grid_constant__ Swiglu a, int row_blocks) {
  const int row = blockIdx.x / row_blocks, first = blockIdx.x % row_blocks * kBlockWidth + 2 * threadIdx.x;
  const Vec2View x(a.x, offset(a.x, row)), result(a.result, offset(a.result, row));
  uint2 values[kVec2s], gates[kVec2s];
#pragma unroll
  for (int i = 0; i < kVec2s; ++i) {
    const int at = min(first + 2 * kGateThreads * i, a.width - 2);
    values[i] = x.load(at), gates[i] = x.load(a.width + at);
  }
#pragma unroll
  for (int i = 0; i < kVec2s; ++i) {
    const int at = first + 2 * kGateThreads * i;
    const float2 value = x.numbers(values[i]), gate = x.numbers(gates[i]);
    if (at < a.width) result.store({value.x * silu(gate.x), value.y * silu(gate.y)}, at);
  }
}

}  // namespace

cudaError_t swiglu(const Swiglu& a, cudaStream_t stream) {
  const int row_blocks = (a.width + kBlockWidth - 1) / kBlockWidth;
  return launch(swiglu_kernel, a.rows * row_blocks, kGateThreads, 0, stream, a, row_blocks);
}

}  // namespace mamba3
