// dq or dk from the slices' sums, added in a fixed order. A thread block takes one chunk of one group.
#include "device/dependent_launch.cuh"
#include "scan/rotary.cuh"
#include "scan/slices.cuh"
#include "scan/stages.h"

namespace mamba3 {
namespace {

constexpr int kBatch = 4;  // slices in flight at once

template <class C>
__global__ void __launch_bounds__(kThreads* C::kPanels)
    slices_kernel(const __grid_constant__ Problem p, const __grid_constant__ SliceSums sums) {
  await_primary();
  constexpr int kPieces = 8 * C::kTiles, kPieceColumns = C::kWide ? 4 : 8;
  __shared__ uint4 rows[kTile][kPieces + 1];  // (rank, token) x column of the key block; padded against conflicts
  const auto& [dkeys, result] = sums.each[blockIdx.x % sums.count];
  const int index = blockIdx.x / sums.count / p.G, group = blockIdx.x / sums.count % p.G;
  const int per_group = sums.slicing.per_group;
  if (index >= total_chunks(p)) return;
  const Chunk chunk = p.chunks[index];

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

cudaError_t sum_slices(const Problem& p, const SliceSums& sums, cudaStream_t stream) {
  const int64_t blocks = int64_t{p.max_chunks} * p.G * sums.count;
  return with_types(p, [&](auto io, auto r) {
    return with_config<decltype(io), decltype(r)::value>(p, [&](auto config) {
      return launch_dependent<slices_kernel<decltype(config)>>(blocks, kThreads * p.panels, 0, stream, p, sums);
    });
  });
}

}  // namespace mamba3
