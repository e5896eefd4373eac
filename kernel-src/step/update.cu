// Mamba-2's step. A warp takes a few rows of one head of one sequence, and shares nothing with the other warps. So all
// of its loads are in flight together, and a small batch waits for memory once.
#include "device/dependent_launch.cuh"
#include "device/functions.cuh"
#include "device/launch.cuh"
#include "device/warp.cuh"
#include "pools/slots.cuh"
#include "step.h"
#include "step/pieces.cuh"

namespace mamba3 {
namespace {

constexpr int kUpdateWarps = 4;
// So few wait on latency, and ask for their state while the kernel ahead still runs.
constexpr unsigned kFewBlocks = 2048;

// `Lanes` share a row, so a narrow state puts several groups of kRows rows in a warp. `tiles` are a head's warps.
template <Dtype D, int Lanes, bool Tied>
__global__ void __launch_bounds__(32 * kUpdateWarps, Tied ? 5 : 3)
    update_kernel(const __grid_constant__ StateUpdate u, unsigned tiles) {
  using Bits = typename Piece<D>::Bits;
  constexpr int kGroups = 32 / Lanes, kShare = Lanes / kRows;  // the lanes that find the same row's terms
  const unsigned task = blockIdx.x * kUpdateWarps + warp(), batch = task / tiles / u.H, head = task / tiles % u.H;
  // A group's rows are kGroups apart, so that one load of the warp is contiguous.
  const int top = task % tiles * kRows * kGroups + lane() / Lanes, group = head / (u.H / u.G);
  const int own_row = top + lane() % Lanes / kShare * kGroups, row = min(own_row, u.P - 1);
  const bool writes = own_row < u.P && lane() % kShare == 0;
  const bool few = gridDim.x <= kFewBlocks;
  if (few && batch < u.B) {  // the slot may still change, which would only waste the request
    const int64_t likely = slot_of(u.slots, batch);
    const int column = lane() % kShare * (kLine / sizeof(Element<D>));
    prefetch_to_l2_if(likely != kPadding && column < u.N,
                      static_cast<Element<D>*>(u.state.data) + offset(u.state, likely, head, row) + column);
  }
  await_primary();
  if (batch >= u.B) return;
  const int64_t slot = slot_of(u.slots, batch), row_stride = kGroups * u.state.stride[2];
  if (slot == kPadding) {
    if (writes) write(0, u.y, batch, head, row);
    return;
  }
  Element<D>* const state = static_cast<Element<D>*>(u.state.data) + offset(u.state, slot, head, top);

  Bits loaded[kRows];
  float k[kWidth], q[kWidth];
  const auto exists = [&](int i, int column) { return column < u.N && top + i * kGroups < u.P; };
  const auto at = [&](int i, int column) { return reinterpret_cast<Bits*>(state + i * row_stride + column); };
  const auto load = [&](int column) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) loaded[i] = load_if(exists(i, column), at(i, column));
#pragma unroll
    for (int n = 0; n < kWidth; ++n) {
      const int own = min(column, u.N - kWidth) + n;
      k[n] = read(u.keys, batch, group, own), q[n] = read(u.queries, batch, group, own);
    }
  };
  int column = lane() % Lanes * kWidth;
  load(column);
  // An absent tensor reads x, since a branch would put one load after another.
  const auto optional = [&](const Values& t, auto... index) {
    return read_at(t.data ? t.data : u.x.data, t.data ? t.dtype : u.x.dtype, offset(t, index...));
  };
  const float x = read(u.x, batch, head, row), raw = read(u.dt, batch, head, row), A = read(u.A, head, row);
  const float bias = optional(u.dt_bias, head, row), skip = optional(u.D, head, row),
              z = optional(u.z, batch, head, row);
  const float biased = u.dt_bias.data ? raw + bias : raw, dt = u.dt_softplus ? softplus(biased) : biased;
  const float own_decay = Tied ? expf(dt * A) : dt, own_input = dt * x;  // with an A for each element, dt as it is

  start_dependents();
  float sums[kRows] = {};
#pragma unroll 1
  for (int left = Lanes * kWidth;; left += Lanes * kWidth) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int source = lane() / Lanes * Lanes + i * kShare;
      const float decay = __shfl_sync(kAllLanes, own_decay, source), input = __shfl_sync(kAllLanes, own_input, source);
      float S[kWidth], sum = sums[i];
      Piece<D>::get(loaded[i], S);
#pragma unroll
      for (int n = 0; n < kWidth; ++n) {
        const int p = min(top + i * kGroups, u.P - 1), own = min(column, u.N - kWidth) + n;
        S[n] = fmaf(input, k[n], (Tied ? decay : expf(decay * read(u.A, head, p, own))) * S[n]);
        sum = fmaf(q[n], S[n], sum);
      }
      store_if(exists(i, column), at(i, column), Piece<D>::of(S));
      sums[i] = exists(i, column) ? sum : sums[i];
    }
    if (Lanes < 32 || left >= u.N) break;
    load(column += Lanes * kWidth);
  }
  sum_and_deal<kRows, 1, Lanes / 2>(sums);
  const float y = u.D.data ? fmaf(skip, x, sums[0]) : sums[0];
  if (writes) write(u.z.data ? y * silu(z) : y, u.y, batch, head, row);
}

template <Dtype D, int Lanes>
cudaError_t launch_update(const StateUpdate& u, cudaStream_t stream) {
  constexpr int kTileRows = kRows * 32 / Lanes;
  const unsigned tiles = (u.P + kTileRows - 1) / kTileRows;
  const int64_t warps = int64_t{u.B} * u.H * tiles, blocks = (warps + kUpdateWarps - 1) / kUpdateWarps;
  if (warps > INT32_MAX) return cudaErrorInvalidConfiguration;
  if (u.A.stride[2] == 0)
    return launch_dependent<update_kernel<D, Lanes, true>>(blocks, 32 * kUpdateWarps, 0, stream, u, tiles);
  return launch_dependent<update_kernel<D, Lanes, false>>(blocks, 32 * kUpdateWarps, 0, stream, u, tiles);
}

}  // namespace

cudaError_t update_state(const StateUpdate& u, cudaStream_t stream) {
  return pick_dtype(u.state.dtype, [&](auto dtype) {
    constexpr Dtype D = decltype(dtype)::value;
    return (u.N <= 8 * kWidth    ? launch_update<D, 8>
            : u.N <= 16 * kWidth ? launch_update<D, 16>
                                 : launch_update<D, 32>)(u, stream);
  });
}

}  // namespace mamba3
