// Mamba-2's gradients of dt and adt. A warp takes one interval of one head, or some of its chunks. A step of the decay
// acts on each pair of a key before it and a query at or after it:
//
//   dadt_t = through + sum_{u >= t} read_u + sum_{u < t} write_u
//
// `through` is the pairs on either side of the whole chunk. With <dS, S> known where a chunk starts, it is that less
// what the chunk reads, and adding what the chunk writes gives <dS, S> for the next. A fused sweep finds it itself.
#include "device/values.cuh"
#include "device/warp.cuh"
#include "scan/chunks.cuh"
#include "scan/follower.cuh"
#include "scan/stages.h"

namespace mamba3 {
namespace {

constexpr int kDecayWarps = 4;

// The warps that share an interval's chunks. Only a fused sweep leaves those independent.
constexpr int interval_warps(const TokenGradients& g) { return g.fused ? kDecayWarps : 1; }

// Over a head's units. A lane has tokens 2 lane and 2 lane + 1 of a chunk.
struct LaneSums {
  float2 reads{}, writes{}, ddt{};

  MAMBA3_DEVICE LaneSums(const Problem& p, const DecaySums& sums, int head, const Chunk& chunk) {
#pragma unroll 1
    for (int unit = head * p.head_units; unit < (head + 1) * p.head_units; ++unit) {
      const int64_t own = int64_t{unit} * p.tokens + first_token(p, chunk) + 2 * lane();
      const auto add = [&](float2& total, const float* terms) {
        total.x += load_if(2 * lane() < count(chunk), terms + own);
        total.y += load_if(2 * lane() + 1 < count(chunk), terms + own + 1);
      };
      add(reads, sums.read), add(writes, sums.write), add(ddt, sums.dt);
    }
  }
};

// <dS, S> of the state that enters a sequence or an interval.
MAMBA3_DEVICE float entering_product(const Problem& p, const TokenGradients& g, int head, const Chunk& chunk) {
  if (enters_sequence<false>(chunk)) {
    const int row = entering_row<false>(p, chunk);
    return g.ends && row != kNoRow ? g.ends[int64_t{row} * p.H + head].level_at_start : 0;
  }
  const BoundaryProducts* shares =
      g.sums.boundaries + (int64_t{interval_of(p, chunk)} * p.units + head * p.head_units) * kSweepWarps;
  return sum_lanes(lane() < kSweepWarps * p.head_units ? shares[lane()].level[0] : 0);
}

// The sum over the lanes below this one, or above it.
template <bool Above>
MAMBA3_DEVICE float sum_others(float x) {
  const int mirror = Above ? 31 : 0;
  const float below = __shfl_up_sync(kAllLanes, scan_lanes(__shfl_xor_sync(kAllLanes, x, mirror), Plus{}), 1);
  return __shfl_xor_sync(kAllLanes, lane() == 0 ? 0 : below, mirror);
}

__global__ void __launch_bounds__(32 * kDecayWarps)
    decay_gradients_kernel(const __grid_constant__ Problem p, const __grid_constant__ TokenGradients g,
                           const __grid_constant__ Follower follower) {
  Follower::Task task;
  if (!follower.start(task, [&] { return p.intervals; })) return;
  const int warps = interval_warps(g), interval = task.item;
  const int head = warps > 1 ? task.nth : task.nth * kDecayWarps + warp();
  if (head >= p.H) return;
  float entering = 0;
  const int end = p.interval_chunk[interval + 1];
  for (int index = p.interval_chunk[interval] + (warps > 1 ? warp() : 0); index < end; index += warps) {
    const Chunk chunk = p.chunks[index];
    follower.await_each(p.head_units,
                        [&](int i) { follower.await(p, head * p.head_units + i, index, chunk, SweepProgress::kLag); });
    const auto [reads, writes, ddt] = LaneSums(p, g.sums.mamba2, head, chunk);
    if (!g.fused && chunk.bits & (Chunk::kOpensInterval | Chunk::kOpensSequence))
      entering = entering_product(p, g, head, chunk);
    const int t = 2 * lane(), last = count(chunk) - 1, position = chunk.start + t;
    const float last_write = __shfl_sync(kAllLanes, last % 2 ? writes.y : writes.x, last / 2);
    const float through = g.fused ? last_write : entering - __shfl_sync(kAllLanes, reads.x, 0);
    const float others = through + sum_others<true>(reads.x + reads.y) + sum_others<false>(writes.x + writes.y);
    if (t <= last) {
      put(continues(p), t == 0 && !g.fused ? entering : others + reads.y + reads.x, g.adt, chunk.batch, head, position);
      put(continues(p), ddt.x, g.dt, chunk.batch, head, position);
    }
    if (t < last) {
      put(continues(p), others + reads.y + writes.x, g.adt, chunk.batch, head, position + 1);
      put(continues(p), ddt.y, g.dt, chunk.batch, head, position + 1);
    }
    entering = through + last_write;
  }
}

}  // namespace

cudaError_t decay_gradients(const Problem& p, const TokenGradients& g, const SweepProgress& progress,
                            cudaStream_t stream) {
  const int each = (p.H * interval_warps(g) + kDecayWarps - 1) / kDecayWarps;
  const Follower follower(p, progress, Follower::intervals(p, progress, each));
  return launch_dependent<decay_gradients_kernel>(follower.blocks(), 32 * kDecayWarps, 0, stream, p, g, follower);
}

}  // namespace mamba3
