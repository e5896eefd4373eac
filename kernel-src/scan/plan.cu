// The table of chunks of a packed batch, built on the device so that the host never reads cu_seqlens.
#include "device/values.cuh"
#include "device/warp.cuh"
#include "scan/chunks.cuh"
#include "scan/stages.h"

namespace mamba3 {
namespace {

constexpr int kPlanThreads = 512;

struct Larger {
  MAMBA3_DEVICE int operator()(int a, int b) const { return max(a, b); }
};

// Combines each thread's value with `running` and those of the threads below; `running` then takes in them all.
template <class Combine>
MAMBA3_DEVICE int scan_block(int x, int& running, Combine combine) {
  __shared__ int totals[kPlanThreads / 32];
  x = scan_lanes(x, combine);
  __syncthreads();
  if (lane() == 31) totals[warp()] = x;
  __syncthreads();
  for (int w = 0; w < kPlanThreads / 32; ++w) {
    if (w == warp()) x = combine(running, x);
    running = combine(running, totals[w]);
  }
  return x;
}

// Offsets that are out of order or out of range become a valid division of the tokens.
MAMBA3_DEVICE int clamped_offset(const Problem& p, int i) {
  if (i >= p.sequences) return p.S;
  const int64_t given = read_index(p.cu_seqlens, p.cu_seqlens_wide, i * p.cu_seqlens_stride);
  return given < 0 ? 0 : given > p.S ? p.S : static_cast<int>(given);
}

__global__ void __launch_bounds__(kPlanThreads) plan_kernel(const __grid_constant__ Problem p) {
  if (threadIdx.x == 0) p.offsets[0] = p.first_chunk[0] = 0;
  int furthest = 0, chunks = 0;
  for (int base = 0; base < p.sequences; base += kPlanThreads) {
    const int sequence = base + threadIdx.x;
    const bool live = sequence < p.sequences;
    const int end = scan_block(clamped_offset(p, sequence + 1), furthest, Larger{});
    if (live) p.offsets[sequence + 1] = end;
    __syncthreads();
    const int own = live ? (end - p.offsets[sequence] + p.chunk_tokens - 1) / p.chunk_tokens : 0;
    const int through = scan_block(own, chunks, Plus{});
    if (live) p.first_chunk[sequence + 1] = through;
  }
  __syncthreads();

  for (int index = threadIdx.x; index < chunks; index += kPlanThreads) {
    int sequence = 0;  // the last one that starts at or before this chunk
    for (int beyond = p.sequences; beyond - sequence > 1;) {
      const int middle = sequence + (beyond - sequence) / 2;
      (p.first_chunk[middle] <= index ? sequence : beyond) = middle;
    }
    const int begin = p.offsets[sequence], start = begin + (index - p.first_chunk[sequence]) * p.chunk_tokens;
    record_chunk(p, index, describe_chunk(p, 0, sequence, begin, p.offsets[sequence + 1], start));
  }
}

}  // namespace

cudaError_t plan_packed(const Problem& p, cudaStream_t stream) {
  return launch(plan_kernel, 1, kPlanThreads, 0, stream, p);
}

}  // namespace mamba3
