// A warp takes one vector of k or q, or 32 heads' steps, of one row.
#include "device/functions.cuh"
#include "device/launch.cuh"
#include "device/vec2.cuh"
#include "device/warp.cuh"
#include "fused.h"

namespace mamba3 {
namespace {

constexpr int kInputWarps = 4;

constexpr int row_tasks(const ScanInputs& a) { return 2 * a.vectors + (a.H + 31) / 32; }

MAMBA3_DEVICE void normalize_vector(const ScanInputs& a, int64_t row, int task) {
  const int which = task >= a.vectors;
  const Vec2View x(a.x, offset(a.x, row) + int64_t{task} * a.N), weight(a.weights[which], 0);
  const Vec2View result(a.keys, offset(a.keys, which, row, task - which * a.vectors));
  float squares = 0;
#pragma unroll 2
  for (int at = 2 * lane(); at < a.N; at += 64) {
    const float2 own = x.numbers(x.load(at));
    squares += own.x * own.x + own.y * own.y;
  }
  const float factor = fast_rsqrt(sum_lanes(squares) * fast_reciprocal(a.N) + a.eps);
#pragma unroll 2
  for (int at = 2 * lane(); at < a.N; at += 64) {
    const float2 own = x.numbers(x.load(at)), w = weight.numbers(weight.load(at));
    result.store({own.x * factor * w.x, own.y * factor * w.y}, at);
  }
}

MAMBA3_DEVICE void write_step(const ScanInputs& a, int64_t row, int head) {
  const int64_t column = int64_t{2} * a.vectors * a.N + head;
  const float biased = read(a.x, row, column) + read(a.dt_bias, head), raw = read(a.x, row, column + a.H);
  const float dt = softplus(biased);
  const float rate = raw >= 0 ? 1 + raw : 1 / (1 - raw);
  write(dt, a.steps, 0, row, head);
  write(-(rate < a.A_floor ? a.A_floor : rate) * dt, a.steps, 1, row, head);
}

__global__ void __launch_bounds__(32 * kInputWarps)
    scan_inputs_kernel(const __grid_constant__ ScanInputs a, int row_blocks) {
  const int row = blockIdx.x / row_blocks, task = blockIdx.x % row_blocks * kInputWarps + warp();
  if (task < 2 * a.vectors) return normalize_vector(a, row, task);
  const int head = 32 * (task - 2 * a.vectors) + lane();
  if (head < a.H) write_step(a, row, head);
}

}  // namespace

cudaError_t scan_inputs(const ScanInputs& a, cudaStream_t stream) {
  const int row_blocks = (row_tasks(a) + kInputWarps - 1) / kInputWarps;
  return launch(scan_inputs_kernel, a.rows * row_blocks, 32 * kInputWarps, 0, stream, a, row_blocks);
}

}  // namespace mamba3
