// Work along one sequence of one head: the running angle, and the final state's angle, key and value.
#include "device/values.cuh"
#include "device/warp.cuh"
#include "scan/sequences.cuh"
#include "scan/stages.h"

namespace mamba3 {
namespace {

constexpr int kMaxWarps = 32;
constexpr int kBatch = 8;  // chunks whose angles are in flight at once

MAMBA3_DEVICE uint32_t initial_phase(const Problem& p, int sequence, int head, int pair) {
  if (pair >= p.Na || !p.in.initial.angle.data) return 0;
  const double turns = read(p.in.initial.angle, sequence, head, pair) * 0.15915494309189535;
  return to_phase(static_cast<float>(turns - rint(turns)));
}

// Replaces each chunk's own angle by the one it starts from, and returns the last. Each warp takes a run of chunks.
MAMBA3_DEVICE uint32_t accumulate_phases(const Problem& p, int sequence, int head, int pair, Span span) {
  __shared__ uint32_t totals[kMaxWarps][kBlockPairs];
  const int warps = blockDim.x / 32, run = (span.end - span.begin + warps - 1) / warps;
  const int begin = span.begin + warp() * run, end = min(begin + run, span.end);
  uint32_t own = 0;
#pragma unroll kBatch
  for (int index = begin; index < end; ++index) own += chunk_bases(p, head, index)[pair];
  __syncthreads();
  totals[warp()][lane()] = own;
  __syncthreads();

  uint32_t phase = 0, last = initial_phase(p, sequence, head, pair);
  for (int w = 0; w < warps; ++w) {
    if (w == warp()) phase = last;
    last += totals[w][lane()];
  }
  for (int base = begin; base < end; base += kBatch) {
    uint32_t steps[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) steps[i] = base + i < end ? chunk_bases(p, head, base + i)[pair] : 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (base + i < end) chunk_bases(p, head, base + i)[pair] = phase;
      phase += steps[i];
    }
  }
  return last;
}

__global__ void __launch_bounds__(32 * kMaxWarps)
    sequences_kernel(const __grid_constant__ Problem p, const __grid_constant__ State final) {
  __shared__ float radians[kMaxPairs];
  const int sequence = blockIdx.x / p.H, head = blockIdx.x % p.H;
  const Span span = sequence_span(p, sequence);
  for (int pair = lane(); pair < turned_pairs(p); pair += kBlockPairs) {
    const uint32_t last = accumulate_phases(p, sequence, head, pair, span);
    if (warp() == 0) radians[pair] = to_radians(last);
  }
  if (!final.ssm) return;
  if (span.begin == span.end) return copy_state(p, p.in.initial, final, sequence, head);
  __syncthreads();

  const Chunk chunk = p.chunks[span.end - 1];
  for (int pair = threadIdx.x; pair < p.Na; pair += blockDim.x) write(radians[pair], final.angle, sequence, head, pair);
  for (int i = threadIdx.x; i < p.R * p.N / 2; i += blockDim.x) {
    const int r = i / (p.N / 2), pair = i % (p.N / 2);
    const float2 biased = last_key(p, chunk, head, r, pair);
    const float2 key = turn_by(pair < p.Na ? radians[pair] : 0).apply(biased.x, biased.y);
    write(key.x, final.k, sequence, r, head, pair_column(p, pair, 0));
    write(key.y, final.k, sequence, r, head, pair_column(p, pair, 1));
  }
  for (int i = threadIdx.x; i < p.P; i += blockDim.x) {
    write(read_at(last_row(p.in.v, chunk, head), p.dtype, i), final.v, sequence, head, i);
  }
}

}  // namespace

cudaError_t link_sequences(const Problem& p, const State& final, cudaStream_t stream) {
  const int batches = (p.max_chunks / p.sequences + kBatch - 1) / kBatch;
  const int fewest = final.ssm ? 4 : 1;
  const int warps = batches < fewest ? fewest : batches > kMaxWarps ? kMaxWarps : batches;
  return launch(sequences_kernel, int64_t{p.sequences} * p.H, 32 * warps, 0, stream, p, final);
}

}  // namespace mamba3
