// A warp takes one vector of k or q, or 32 heads' steps, in a tile of four rows whose loads are in flight together.
// With u such a vector, r its inverse RMS, and g the gradient at u r, the gradient at u is r (g - u r^2 mean(g u)).
#include <algorithm>

#include "device/dependent_launch.cuh"
#include "device/functions.cuh"
#include "device/vec4.cuh"
#include "device/warp.cuh"
#include "fused.h"

namespace mamba3 {
namespace {

constexpr int kInputWarps = 4, kGradientWarps = 16;
constexpr int kTileRows = 4;
constexpr int kHeadLanes = 32 / kTileRows;

constexpr int64_t tiles(const ScanInputs& a) { return pieces(a.rows, kTileRows); }
constexpr int head_groups(const ScanInputs& a) { return pieces(a.H, 32); }
MAMBA3_DEVICE int column(int i) { return 4 * (lane() + 32 * i); }

// One vector of k (`which` is 0) or of q in each row of a tile, in `Vec4s` vectors a lane.
template <bool Aligned, int Vec4s>
struct Keys {
  using Row = Vec4Row<Aligned>;
  const ScanInputs& a;
  const int64_t first_row;
  const int which, vector;

  MAMBA3_DEVICE bool has(int row) const { return first_row + row < a.rows; }
  MAMBA3_DEVICE Row part(const Values& t, int row, int at) const {
    return {t, first_row + row, has(row) ? a.N : 0, at * a.N};
  }
  MAMBA3_DEVICE Row in_projection(const Values& t, int row) const { return part(t, row, which * a.vectors + vector); }
  MAMBA3_DEVICE Row in_keys(int row) const { return part(a.keys[which], row, vector); }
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
    uint4 loaded[kTileRows][Vec4s], loaded_weight[Vec4s];
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) load(in_projection(a.x, row), loaded[row]);
    Vec4 u[Vec4s], w[Vec4s];
    load(weight(), loaded_weight), unpack(weight(), loaded_weight, w);
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) {
      unpack(in_projection(a.x, row), loaded[row], u);
      const float r = fast_rsqrt(mean_product(u, u) + a.eps);
#pragma unroll
      for (int i = 0; i < Vec4s; ++i) {
#pragma unroll
        for (int e = 0; e < 4; ++e) u[i][e] = u[i][e] * r * w[i][e];
        in_keys(row).store(u[i], column(i));
      }
    }
  }

  // A lane reads its columns of the incoming gradient before it writes them in `dx`, so the two may be one.
  MAMBA3_DEVICE void differentiate(const Values& dx, Vec4 (&dweight)[Vec4s]) const {
    uint4 loaded[kTileRows][2][Vec4s], loaded_weight[Vec4s];
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) {
      load(in_projection(a.x, row), loaded[row][0]), load(in_keys(row), loaded[row][1]);
    }
    Vec4 u[Vec4s], w[Vec4s], dy[Vec4s], g[Vec4s];
    load(weight(), loaded_weight), unpack(weight(), loaded_weight, w);
#pragma unroll
    for (int row = 0; row < kTileRows; ++row) {
      if (!has(row)) break;
      unpack(in_projection(a.x, row), loaded[row][0], u), unpack(in_keys(row), loaded[row][1], dy);
#pragma unroll
      for (int i = 0; i < 4 * Vec4s; ++i) g[i / 4][i % 4] = w[i / 4][i % 4] * dy[i / 4][i % 4];
      const float r = fast_rsqrt(mean_product(u, u) + a.eps), along = mean_product(g, u) * r;
#pragma unroll
      for (int i = 0; i < Vec4s; ++i) {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const float normed = u[i][e] * r;
          g[i][e] = r * fmaf(-normed, along, g[i][e]), dweight[i][e] = fmaf(dy[i][e], normed, dweight[i][e]);
        }
        in_projection(dx, row).store(g[i], column(i));
      }
    }
  }
};

// One head's dt and -A. The rate is 1 + a from 0 up, and 1 / (1 - a) below.
struct Step {
  float dt, rate;
  bool floored;

  MAMBA3_DEVICE Step(float biased, float raw, float floor)
      : dt(softplus(biased)), rate(raw >= 0 ? 1 + raw : 1 / (1 - raw)), floored(rate < floor) {
    if (floored) rate = floor;
  }
};

// A lane's four of a tile's steps. The warp covers 4 rows of 8 heads at a time, so that it moves whole runs of dt and
// A dt whether those lie by row or by head. Lanes past the last row or head read that again, and write nothing.
class Steps {
 public:
  MAMBA3_DEVICE Steps(const ScanInputs& a, int64_t first_row, int first_head)
      : a_(a), first_head_(first_head + lane() % kHeadLanes), row_(first_row + lane() / kHeadLanes) {
    has_row_ = row_ < a.rows;
    if (!has_row_) row_ = a.rows - 1;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      biased_[i] = read(a.x, row_, dt_column(i)) + read(a.dt_bias, 0, head(i));
      raw_[i] = read(a.x, row_, dt_column(i) + a.H);
    }
  }

  MAMBA3_DEVICE void store() const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!has(i)) break;
      const Step step(biased_[i], raw_[i], a_.A_floor);
      write(step.dt, a_.dt, row_, head(i)), write(-step.rate * step.dt, a_.adt, row_, head(i));
    }
  }

  MAMBA3_DEVICE void differentiate(const Values& dx, Vec4& dbias) const {
    Vec4 ddt, dadt;
#pragma unroll
    for (int i = 0; i < 4; ++i) ddt[i] = read(a_.dt, row_, head(i)), dadt[i] = read(a_.adt, row_, head(i));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!has(i)) break;
      const Step step(biased_[i], raw_[i], a_.A_floor);
      const float dbiased = fmaf(-step.rate, dadt[i], ddt[i]) * sigmoid(biased_[i]);
      const float slope = step.floored ? 0 : raw_[i] >= 0 ? 1 : step.rate * step.rate;
      write(dbiased, dx, row_, dt_column(i)), write(-dadt[i] * step.dt * slope, dx, row_, dt_column(i) + a_.H);
      dbias[i] += dbiased;
    }
  }

 private:
  MAMBA3_DEVICE bool has(int i) const { return has_row_ && first_head_ + kHeadLanes * i < a_.H; }
  MAMBA3_DEVICE int head(int i) const { return min(first_head_ + kHeadLanes * i, a_.H - 1); }
  MAMBA3_DEVICE int dt_column(int i) const { return 2 * a_.vectors * a_.N + head(i); }

  const ScanInputs& a_;
  const int first_head_;
  int64_t row_;
  bool has_row_;
  Vec4 biased_, raw_;
};

template <bool Aligned, int Vec4s>
__global__ void __launch_bounds__(32 * kInputWarps)
    scan_inputs_kernel(const __grid_constant__ ScanInputs a, int tile_blocks) {
  await_primary();
  const int64_t first_row = int64_t{blockIdx.x / tile_blocks} * kTileRows;
  const int task = blockIdx.x % tile_blocks * kInputWarps + warp();
  const int which = task >= a.vectors, first_head = 32 * (task - 2 * a.vectors);
  if (task < 2 * a.vectors) return Keys<Aligned, Vec4s>{a, first_row, which, task - which * a.vectors}.normalize();
  if (first_head < a.H) Steps(a, first_row, first_head).store();
}

// A block takes one part of the tiles for k, for q, or for 32 heads, and adds up that part of a parameter's gradient.
template <bool Aligned, int Vec4s>
__global__ void __launch_bounds__(32 * kGradientWarps, Vec4s == 1 ? 2 : 1)
    scan_inputs_backward_kernel(const __grid_constant__ ScanInputs a, const __grid_constant__ ScanInputGradients g) {
  __shared__ Vec4 shares[kGradientWarps][32 * Vec4s];
  await_primary();
  const int parts = g.dt_bias.parts, task = blockIdx.x / parts, part = blockIdx.x % parts;
  const int first = part * kGradientWarps + warp(), warps = parts * kGradientWarps, first_head = 32 * (task - 2);
  Vec4 sums[Vec4s] = {};
  if (task < 2) {
    // Tiles and vectors advance apart, which saves a division.
    int64_t tile = first / a.vectors;
    for (int vector = first % a.vectors; tile < tiles(a);) {
      Keys<Aligned, Vec4s>{a, tile * kTileRows, task, vector}.differentiate(g.x, sums);
      tile += warps / a.vectors, vector += warps % a.vectors;
      if (vector >= a.vectors) ++tile, vector -= a.vectors;
    }
  } else {
    for (int64_t tile = first; tile < tiles(a); tile += warps) {
      Steps(a, tile * kTileRows, first_head).differentiate(g.x, sums[0]);
    }
  }
#pragma unroll
  for (int i = 0; i < Vec4s; ++i) shares[warp()][32 * i + lane()] = sums[i];
  __syncthreads();  // publishes the warps' shares

  const Partials& partials = task < 2 ? g.weights[task] : g.dt_bias;
  const int own = threadIdx.x, element = task < 2 ? own : first_head + own;
  if (element >= partials.size || (task >= 2 && own >= 32)) return;
  float sum = 0;
  if (task < 2) {
    for (int w = 0; w < kGradientWarps; ++w) sum += shares[w][own / 4][own % 4];
  } else {
    for (int w = 0; w < kGradientWarps; ++w) {
      for (int from = own % kHeadLanes; from < 32; from += kHeadLanes) sum += shares[w][from][own / kHeadLanes];
    }
  }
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
  const int tile_blocks = pieces(2 * a.vectors + head_groups(a), kInputWarps);
  return pick_form(a, {}, [&](auto aligned, auto vec4s) {
    return launch_dependent<scan_inputs_kernel<aligned.value, vec4s.value>>(tiles(a) * tile_blocks, 32 * kInputWarps, 0,
                                                                            stream, a, tile_blocks);
  });
}

int scan_inputs_parts(const ScanInputs& a, int processors) {
  return std::min<int64_t>(processors, pieces(tiles(a) * a.vectors, kGradientWarps));
}

cudaError_t scan_inputs_backward(const ScanInputs& a, const ScanInputGradients& g, cudaStream_t stream) {
  const cudaError_t error = pick_form(a, g.x, [&](auto aligned, auto vec4s) {
    return launch_dependent<scan_inputs_backward_kernel<aligned.value, vec4s.value>>(
        g.dt_bias.parts * (2 + head_groups(a)), 32 * kGradientWarps, 0, stream, a, g);
  });
  return error == cudaSuccess ? sum_parameters({{g.weights[0], g.weights[1], g.dt_bias}}, stream) : error;
}

}  // namespace mamba3
