// A warp takes one vector of k or q, or 32 heads' steps, of one row. With u such a vector, r its inverse RMS, and g the
// gradient at u r, the gradient at u is r (g - u r^2 mean(g u)).
#include <algorithm>

#include "device/functions.cuh"
#include "device/launch.cuh"
#include "device/vec4.cuh"
#include "device/warp.cuh"
#include "fused.h"

namespace mamba3 {
namespace {

constexpr int kInputWarps = 4, kGradientWarps = 16;

constexpr int head_groups(const ScanInputs& a) { return pieces(a.H, 32); }
MAMBA3_DEVICE int column(int i) { return 4 * (lane() + 32 * i); }

// One vector of k (`which` is 0) or of q, in `Vec4s` vectors a lane.
template <bool Aligned, int Vec4s>
struct Key {
  using Row = Vec4Row<Aligned>;
  const ScanInputs& a;
  const int64_t row;
  const int which, vector;

  MAMBA3_DEVICE Row in_projection(const Values& t) const { return {t, row, a.N, (which * a.vectors + vector) * a.N}; }
  MAMBA3_DEVICE Row in_keys() const { return {a.keys[which], row, a.N, vector * a.N}; }
  MAMBA3_DEVICE Row weight() const { return {a.weights[which], 0, a.N}; }

  static MAMBA3_DEVICE void load(const Row& source, uint4 (&loaded)[Vec4s]) {
#pragma unroll
    for (int i = 0; i < Vec4s; ++i) loaded[i] = source.load(column(i));
  }

  static MAMBA3_DEVICE void unpack(const Row& source, const uint4 (&loaded)[Vec4s], Vec4 (&x)[Vec4s]) {
#pragma unroll
    for (int i = 0; i < Vec4s; ++i) x[i] = source.numbers(loaded[i]);
  }

  MAMBA3_DEVICE float mean_product(const Vec4 (&x)[Vec4s], const Vec4 (&y)[Vec4s]) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4 * Vec4s; ++i) sum = fmaf(x[i / 4][i % 4], y[i / 4][i % 4], sum);
    return sum_lanes(sum) * fast_reciprocal(a.N);
  }

  MAMBA3_DEVICE void normalize() const {
    uint4 loaded[2][Vec4s];
    Vec4 u[Vec4s], w[Vec4s];
    load(in_projection(a.x), loaded[0]), load(weight(), loaded[1]);
    unpack(in_projection(a.x), loaded[0], u), unpack(weight(), loaded[1], w);
    const float r = fast_rsqrt(mean_product(u, u) + a.eps);
#pragma unroll
    for (int i = 0; i < Vec4s; ++i) {
#pragma unroll
      for (int e = 0; e < 4; ++e) u[i][e] = u[i][e] * r * w[i][e];
      in_keys().store(u[i], column(i));
    }
  }

  // A lane reads its columns of the incoming gradient before it writes them in `dx`, so the two may be one.
  MAMBA3_DEVICE void differentiate(const Values& dx, Vec4 (&dweight)[Vec4s]) const {
    uint4 loaded[3][Vec4s];
    Vec4 u[Vec4s], dy[Vec4s], g[Vec4s];
    load(in_projection(a.x), loaded[0]), load(in_keys(), loaded[1]), load(weight(), loaded[2]);
    unpack(in_projection(a.x), loaded[0], u), unpack(in_keys(), loaded[1], dy), unpack(weight(), loaded[2], g);
#pragma unroll
    for (int i = 0; i < 4 * Vec4s; ++i) g[i / 4][i % 4] *= dy[i / 4][i % 4];
    const float r = fast_rsqrt(mean_product(u, u) + a.eps), along = mean_product(g, u) * r;
#pragma unroll
    for (int i = 0; i < Vec4s; ++i) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const float normed = u[i][e] * r;
        g[i][e] = r * fmaf(-normed, along, g[i][e]), dweight[i][e] = fmaf(dy[i][e], normed, dweight[i][e]);
      }
      in_projection(dx).store(g[i], column(i));
    }
  }
};

// One head's dt and -A. The rate is 1 + a from 0 up, and 1 / (1 - a) below.
struct Step {
  const int column;
  float biased, raw, dt, rate;
  bool floored;

  MAMBA3_DEVICE Step(const ScanInputs& a, int64_t row, int head) : column(2 * a.vectors * a.N + head) {
    biased = read(a.x, row, column) + read(a.dt_bias, 0, head), raw = read(a.x, row, column + a.H);
    dt = softplus(biased), rate = raw >= 0 ? 1 + raw : 1 / (1 - raw);
    floored = rate < a.A_floor;
    if (floored) rate = a.A_floor;
  }
};

template <bool Aligned, int Vec4s>
__global__ void __launch_bounds__(32 * kInputWarps)
    scan_inputs_kernel(const __grid_constant__ ScanInputs a, int row_blocks) {
  const int row = blockIdx.x / row_blocks, task = blockIdx.x % row_blocks * kInputWarps + warp();
  const int which = task >= a.vectors, head = 32 * (task - 2 * a.vectors) + lane();
  if (task < 2 * a.vectors) return Key<Aligned, Vec4s>{a, row, which, task - which * a.vectors}.normalize();
  if (head >= a.H) return;
  const Step step(a, row, head);
  write(step.dt, a.dt, row, head), write(-step.rate * step.dt, a.adt, row, head);
}

// Returns the gradient of dt_bias.
MAMBA3_DEVICE float differentiate_step(const ScanInputs& a, const Values& dx, int64_t row, int head) {
  const float ddt = read(a.dt, row, head), dadt = read(a.adt, row, head);
  const Step step(a, row, head);
  const float dbiased = fmaf(-step.rate, dadt, ddt) * sigmoid(step.biased);
  const float slope = step.floored ? 0 : step.raw >= 0 ? 1 : step.rate * step.rate;
  write(dbiased, dx, row, step.column), write(-dadt * step.dt * slope, dx, row, step.column + a.H);
  return dbiased;
}

// A block takes one part of the rows for k, for q, or for 32 heads, and adds up that part of a parameter's gradient.
template <bool Aligned, int Vec4s>
__global__ void __launch_bounds__(32 * kGradientWarps)
    scan_inputs_backward_kernel(const __grid_constant__ ScanInputs a, const __grid_constant__ ScanInputGradients g) {
  __shared__ Vec4 shares[kGradientWarps][32 * Vec4s];
  const int parts = g.dt_bias.parts, task = blockIdx.x / parts, part = blockIdx.x % parts;
  const int first = part * kGradientWarps + warp(), warps = parts * kGradientWarps;
  const int first_head = 32 * (task - 2), head = first_head + lane();
  Vec4 sums[Vec4s] = {};
  if (task < 2) {
    // Rows and vectors advance apart, which saves a division.
    int64_t row = first / a.vectors;
    for (int vector = first % a.vectors; row < a.rows;) {
      Key<Aligned, Vec4s>{a, row, task, vector}.differentiate(g.x, sums);
      row += warps / a.vectors, vector += warps % a.vectors;
      if (vector >= a.vectors) ++row, vector -= a.vectors;
    }
  } else if (head < a.H) {
    for (int64_t row = first; row < a.rows; row += warps) sums[0][0] += differentiate_step(a, g.x, row, head);
  }
#pragma unroll
  for (int i = 0; i < Vec4s; ++i) shares[warp()][32 * i + lane()] = sums[i];
  __syncthreads();  // publishes the warps' shares

  const Partials& partials = task < 2 ? g.weights[task] : g.dt_bias;
  const int own = threadIdx.x, element = task < 2 ? own : first_head + own;
  if (element >= partials.size || (task >= 2 && own >= 32)) return;
  float sum = 0;
  for (int w = 0; w < kGradientWarps; ++w) sum += task < 2 ? shares[w][own / 4][own % 4] : shares[w][own][0];
  partials.data[int64_t{part} * partials.size + element] = sum;
}

// Returns body(Aligned, Vec4s), both as constants.
template <class Body>
cudaError_t pick_form(const ScanInputs& a, const Values& dx, Body body) {
  using One = std::integral_constant<int, 1>;
  using Most = std::integral_constant<int, ScanInputs::kWidest / 128>;
  if (!fit_vec4s(a.N, a.x, a.weights[0], a.weights[1], a.keys[0], a.keys[1], dx))
    return body(std::false_type{}, Most{});
  return a.N <= 128 ? body(std::true_type{}, One{}) : body(std::true_type{}, Most{});
}

}  // namespace

cudaError_t scan_inputs(const ScanInputs& a, cudaStream_t stream) {
  const int row_blocks = pieces(2 * a.vectors + head_groups(a), kInputWarps);
  return pick_form(a, {}, [&](auto aligned, auto vec4s) {
    return launch(scan_inputs_kernel<aligned.value, vec4s.value>, a.rows * row_blocks, 32 * kInputWarps, 0, stream, a,
                  row_blocks);
  });
}

int scan_inputs_parts(const ScanInputs& a, int processors) {
  return std::min<int64_t>(processors, pieces(a.rows * a.vectors, kGradientWarps));
}

cudaError_t scan_inputs_backward(const ScanInputs& a, const ScanInputGradients& g, cudaStream_t stream) {
  const cudaError_t error = pick_form(a, g.x, [&](auto aligned, auto vec4s) {
    return launch(scan_inputs_backward_kernel<aligned.value, vec4s.value>, g.dt_bias.parts * (2 + head_groups(a)),
                  32 * kGradientWarps, 0, stream, a, g);
  });
  return error == cudaSuccess ? sum_parameters({{g.weights[0], g.weights[1], g.dt_bias}}, stream) : error;
}

}  // namespace mamba3
