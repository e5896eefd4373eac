// Mamba-2's step. A thread block takes some rows of one head of one sequence. As in step.cu, the state is asked for
// first, and arrives while the small vectors are prepared in shared memory.
#include "device/functions.cuh"
#include "device/launch.cuh"
#include "device/warp.cuh"
#include "pools/slots.cuh"
#include "step.h"
#include "step/pieces.cuh"

namespace mamba3 {
namespace {

constexpr int kUpdateWarps = 4, kUpdateThreads = 32 * kUpdateWarps;
constexpr int kGroups = 2;  // of kRows rows, that each lane takes

// The lanes of a row: a narrow state puts several rows in a warp.
struct Tiling {
  int lanes, rows, tiles;  // rows and tiles: of a block, and of a head
};

struct alignas(16) RowTerms {
  float decay;  // with an A for each element: dt
  float input, y, gate;
};

template <Dtype D, bool Tied>
__global__ void __launch_bounds__(kUpdateThreads) update_kernel(const __grid_constant__ StateUpdate u, Tiling tiling) {
  using Bits = typename Piece<D>::Bits;
  const int batch = blockIdx.x / tiling.tiles / u.H, head = blockIdx.x / tiling.tiles % u.H;
  const int top = blockIdx.x % tiling.tiles * tiling.rows, rows = min(tiling.rows, u.P - top);
  const int64_t slot = slot_of(u.slots, batch), row_stride = u.state.stride[2];
  if (slot == kPadding) {
    for (int i = threadIdx.x; i < rows; i += kUpdateThreads) write(0, u.y, batch, head, top + i);
    return;
  }
  Element<D>* const state = static_cast<Element<D>*>(u.state.data) + offset(u.state, slot, head, top);
  // A lane's rows are `across` apart. A quarter warp asks L2 for one line of each.
  const int across = 32 / tiling.lanes, stride = kRows * across * kUpdateWarps;
  const auto prefetch = [&](int first) {
    const int row = first + lane() % kRows * across, column = lane() / kRows * (kLine / sizeof(Element<D>));
    prefetch_to_l2_if(row < rows && column < u.N, state + row * row_stride + column);
  };
  const int own_row = kRows * across * warp() + lane() / tiling.lanes;
#pragma unroll
  for (int i = 0; i < 16 / static_cast<int>(sizeof(Bits)); ++i) prefetch(own_row + i * stride);

  RowTerms* const terms = reinterpret_cast<RowTerms*>(dynamic_shared());
  float *const keys = &terms[tiling.rows].decay, *const queries = keys + u.N;
#pragma unroll 1
  for (int i = kUpdateThreads - 1 - threadIdx.x; i < rows; i += kUpdateThreads) {
    const int row = top + i;
    const float x = read(u.x, batch, head, row), raw = read(u.dt, batch, head, row), A = read(u.A, head, row);
    const float biased = raw + read_or(0, u.dt_bias, head, row), skip = read_or(0, u.D, head, row);
    const float gate = u.z.data ? silu(read(u.z, batch, head, row)) : 1, dt = u.dt_softplus ? softplus(biased) : biased;
    terms[i] = {Tied ? expf(dt * A) : dt, dt * x, skip * x, gate};
  }
#pragma unroll 1
  for (int n = threadIdx.x, group = head / (u.H / u.G); n < u.N; n += kUpdateThreads) {
    const float key = read(u.keys, batch, group, n), query = read(u.queries, batch, group, n);
    keys[n] = key, queries[n] = query;
  }
  __syncthreads();  // publishes the keys, the queries and the rows' terms

#pragma unroll 1
  for (int left = 0; left < u.N; left += 32 * kWidth) {
    const int column = left + lane() % tiling.lanes * kWidth, own = min(column, u.N - kWidth);
    float k[kWidth], q[kWidth];
    load_piece(k, keys + own), load_piece(q, queries + own);
#pragma unroll 1
    for (int first = own_row; first - lane() / tiling.lanes < rows; first += stride) {
      const auto exists = [&](int i) { return column < u.N && first + i * across < rows; };
      const auto at = [&](int i) {
        return reinterpret_cast<Bits*>(state + (first + i * across) * row_stride + column);
      };
      float S[kRows][kWidth], sums[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) Piece<D>::get(load_if(exists(i), at(i)), S[i]);
      if (sizeof(Bits) == 16) prefetch(first + stride);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int row = min(first + i * across, rows - 1);
        const float decay = terms[row].decay, input = terms[row].input;
        float sum = 0;
#pragma unroll
        for (int n = 0; n < kWidth; ++n) {
          const float factor = Tied ? decay : expf(decay * read(u.A, head, top + row, own + n));
          S[i][n] = fmaf(input, k[n], factor * S[i][n]);
          sum = fmaf(q[n], S[i][n], sum);
        }
        store_if(exists(i), at(i), Piece<D>::of(S[i]));
        sums[i] = exists(i) ? sum : 0;
      }
      if (tiling.lanes == 32) {
        sum_and_deal<kRows, 1>(sums);
        if (lane() % 4 == 0 && first + lane() / 4 < rows) terms[first + lane() / 4].y += sums[0];
        continue;
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float sum = sum_lanes(sums[i], tiling.lanes);
        if (column == 0 && exists(i)) terms[first + i * across].y += sum;
      }
    }
  }
  __syncthreads();  // publishes the rows' sums
  for (int i = threadIdx.x; i < rows; i += kUpdateThreads) write(terms[i].y * terms[i].gate, u.y, batch, head, top + i);
}

}  // namespace

cudaError_t update_state(const StateUpdate& u, cudaStream_t stream) {
  int lanes = 4;
  while (lanes < 32 && lanes * kWidth < u.N) lanes *= 2;
  const int rows = kGroups * kRows * kUpdateThreads / lanes;
  const Tiling tiling{lanes, rows, (u.P + rows - 1) / rows};
  const auto kernel = pick_dtype(u.state.dtype, [&](auto dtype) {
    constexpr Dtype D = decltype(dtype)::value;
    return u.A.stride[2] == 0 ? update_kernel<D, true> : update_kernel<D, false>;
  });
  const int shared_bytes = rows * sizeof(RowTerms) + 2 * u.N * sizeof(float);
  return launch(kernel, int64_t{u.B} * u.H * tiling.tiles, kUpdateThreads, shared_bytes, stream, u, tiling);
}

}  // namespace mamba3
