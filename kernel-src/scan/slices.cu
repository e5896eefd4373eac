// dq or dk from the slices' sums, added in a fixed order. A thread block takes one chunk of one group.
#include "scan/follower.cuh"
#include "scan/rotary.cuh"
#include "scan/slices.cuh"
#include "scan/stages.h"

namespace mamba3 {
namespace {

constexpr int kBatch = 4;  // slices in flight at once

template <class C>
__global__ void __launch_bounds__(kThreads* C::kPanels)
    slices_kernel(const __grid_constant__ Problem p, const __grid_constant__ SliceSums sums,
                  const __grid_constant__ Follower follower) {
  constexpr int kPieces = 8 * C::kTiles, kPieceColumns = C::kWide ? 4 : 8;
  __shared__ uint4 rows[kTile][kPieces + 1];  // (rank, token) x column of the key block; padded against conflicts
  Follower::Task task;
  if (!follower.start(task, [&] { return total_chunks(p); })) return;
  const auto& [dkeys, result] = sums.each[task.nth % sums.count];
  const int group = task.nth / sums.count, group_units = p.units / p.G, per_group = sums.slicing.per_group;
  const Chunk chunk = p.chunks[task.item];
  // A slice's last unit adds after all the others.
  follower.await_each(warp() == 0 ? per_group : 0, [&](int slice) {
    const int end = min((slice + 1) * sums.slicing.length, group_units);
    follower.await(p, group * group_units + end - 1, task.item, chunk, 0);
  });
  __syncthreads();  // publishes what the first warp has seen

  uint2* plane = slice_plane(p, dkeys, sums.slicing, group * per_group, warp() % kWarps, chunk);
  const int tokens = 8 * warp() < p.pairs ? count(chunk) : 0;  // a sweep need not write a plane that has no pairs
  Accumulator sum{};
  for (int base = 0; base < per_group; base += kBatch) {
    typename SliceSum<C>::Share parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i, plane += sums.slicing.planes * plane_size(p)) {
      parts[i] = SliceSum<C>(plane, warp() / kWarps).load(base + i < per_group ? tokens : 0);
    }
#pragma unroll
    for (const auto& part : parts) add_elements(sum, SliceSum<C>::numbers(part));
  }

  const int pair = threadIdx.x / 4;
  if (pair < p.pairs) {
    // Mamba-2's columns are in the state's order as they come.
    const int first = p.mamba2 ? pair / 8 * 16 + pair % 8 : p.interleaved ? 2 * pair : pair;
    const int apart = p.mamba2 ? 8 : p.interleaved ? 1 : p.pairs;
    for_elements<C>(sum, [&](int r, int k, int side, int e, float x) {
      uint4* const own = rows[r * C::T + 8 * k + 2 * lane_column() + e];
      if constexpr (C::kWide) {
        reinterpret_cast<float*>(own)[first + side * apart] = x;
      } else {
        reinterpret_cast<uint16_t*>(own)[first + side * apart] = static_cast<uint16_t>(C::Io::pack(x, 0));
      }
    });
  }
  __syncthreads();  // publishes the rows
  const int piece = threadIdx.x % kPieces, target = block_column(p, kPieceColumns * piece) / kPieceColumns;
#pragma unroll
  for (int i = threadIdx.x / kPieces; i < kTile; i += kThreads * C::kPanels / kPieces) {
    const int r = i / C::T, t = i % C::T;
    if (kPieceColumns * piece >= 2 * p.pairs || r >= p.R || t >= count(chunk)) continue;
    reinterpret_cast<uint4*>(row(result, chunk.batch, chunk.start + t, group, r))[target] = rows[i][piece];
  }
}

}  // namespace

cudaError_t sum_slices(const Problem& p, const SliceSums& sums, const SweepProgress& progress, cudaStream_t stream) {
  const Follower follower(p, progress, Follower::chunks(p, p.G * sums.count));
  return with_types(p, [&](auto io, auto r) {
    return with_config<decltype(io), decltype(r)::value>(p, [&](auto config) {
      return launch_dependent<slices_kernel<decltype(config)>>(follower.blocks(), kThreads * p.panels, 0, stream, p,
                                                               sums, follower);
    });
  });
}

}  // namespace mamba3
