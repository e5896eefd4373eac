// The table of chunks of a packed batch, built on the device so that the host never reads its boundaries.
#include <algorithm>

#include "device/launch.cuh"
#include "device/values.cuh"
#include "device/warp.cuh"
#include "scan/chunks.cuh"
#include "scan/stages.h"
#include "scan/tail.cuh"

namespace mamba3 {
namespace {

constexpr int kPlanThreads = 512;
constexpr int kTailBlocks = 64;  // few enough to start at once on any card

struct Larger {
  MAMBA3_DEVICE int operator()(int a, int b) const { return max(a, b); }
};

// Combines each thread's value with `running` and those of the threads below; `running` then takes in them all.
template <class Combine>
MAMBA3_DEVICE int scan_block(int x, int& running, Combine combine) {
  __shared__ int totals[kPlanThreads / 32];
  x = scan_lanes(x, combine);
  __syncthreads();  // frees the last call's totals
  if (lane() == 31) totals[warp()] = x;
  __syncthreads();  // publishes the totals
  for (int w = 0; w < kPlanThreads / 32; ++w) {
    if (w == warp()) x = combine(running, x);
    running = combine(running, totals[w]);
  }
  return x;
}

// Offsets that are out of order or out of range become a valid division of the tokens.
MAMBA3_DEVICE int clamped_offset(const Problem& p, int i) {
  const int64_t given = read(p.cu_seqlens, min(i, p.sequences));
  return given < 0 ? 0 : given > p.S ? p.S : static_cast<int>(given);
}

// Calls body(sequence, its end) for each sequence of cu_seqlens, and returns the last one's end.
template <class Body>
MAMBA3_DEVICE int for_offsets(const Problem& p, Body body) {
  int furthest = 0;
  for (int base = 0; base < p.sequences; base += kPlanThreads) {
    const int sequence = base + threadIdx.x, end = scan_block(clamped_offset(p, sequence + 1), furthest, Larger{});
    if (sequence < p.sequences) body(sequence, end);
  }
  return furthest;
}

// These two fill `offsets`, and return the number of sequences.
MAMBA3_DEVICE int copy_offsets(const Problem& p) {
  for_offsets(p, [&](int sequence, int end) { p.offsets[sequence + 1] = end; });
  return p.sequences;
}

MAMBA3_DEVICE int find_offsets(const Problem& p) {
  constexpr int kRun = 8;  // tokens a thread
  int sequences = 0;
  for (int base = 0; base < p.tokens; base += kRun * kPlanThreads) {
    const int first = base + kRun * threadIdx.x;
    int64_t ids[kRun + 1];
    bool ends_row[kRun + 1];
    int batch = first / p.S, position = first % p.S;
#pragma unroll
    for (int i = 0; i <= kRun; ++i) {
      ids[i] = batch < p.B ? read(p.seq_idx, batch, position) : 0;
      ends_row[i] = ++position == p.S;
      if (ends_row[i]) ++batch, position = 0;
    }
    const auto closes = [&](int i) { return first + i < p.tokens && (ends_row[i] || ids[i] != ids[i + 1]); };
    int own = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) own += closes(i);
    int closed = scan_block(own, sequences, Plus{}) - own;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (closes(i)) p.offsets[++closed] = first + i + 1;
    }
  }
  return sequences;
}

MAMBA3_DEVICE void plan_chunks(const Problem& p) {
  if (threadIdx.x == 0) p.offsets[0] = p.first_chunk[0] = 0;
  const int sequences = p.seq_idx.data ? find_offsets(p) : copy_offsets(p);
  __syncthreads();  // publishes the offsets
  int chunks = 0;
  for (int base = 0; base < sequences; base += kPlanThreads) {
    const int sequence = base + threadIdx.x;
    const bool live = sequence < sequences;
    const int tokens = live ? p.offsets[sequence + 1] - p.offsets[sequence] : 0;
    const int through = scan_block((tokens + p.chunk_tokens - 1) / p.chunk_tokens, chunks, Plus{});
    if (live) p.first_chunk[sequence + 1] = through;
  }
  __syncthreads();  // publishes first_chunk

  if (p.seq_idx.data && threadIdx.x == 0) p.row_chunk[p.B] = chunks;
  for (int interval = intervals_before(p, p.offsets[sequences]) + threadIdx.x; interval <= p.intervals;
       interval += kPlanThreads) {
    p.interval_chunk[interval] = chunks;
  }
  for (int index = threadIdx.x; index < chunks; index += kPlanThreads) {
    int sequence = 0;  // the last one that starts at or before this chunk
    for (int beyond = sequences; beyond - sequence > 1;) {
      const int middle = sequence + (beyond - sequence) / 2;
      (p.first_chunk[middle] <= index ? sequence : beyond) = middle;
    }
    const int batch = p.offsets[sequence] / p.S, begin = p.offsets[sequence] % p.S;
    const int start = begin + (index - p.first_chunk[sequence]) * p.chunk_tokens;
    record_chunk(p, index, describe_chunk(p, batch, sequence, begin, p.offsets[sequence + 1] - batch * p.S, start));
    if (p.seq_idx.data && start == 0) p.row_chunk[batch] = index;
  }
}

// The first block plans, and the others clear the tail.
__global__ void __launch_bounds__(kPlanThreads)
    plan_kernel(const __grid_constant__ Problem p, const __grid_constant__ Tail tail) {
  if (blockIdx.x == 0) return plan_chunks(p);
  if (clamped_offset(p, p.sequences) == p.S) return;
  const int end = for_offsets(p, [](int, int) {}), thread = (blockIdx.x - 1) * kPlanThreads + threadIdx.x;
  TailWriter{p, end, thread, static_cast<int>(gridDim.x - 1) * kPlanThreads}.clear(tail);
}

}  // namespace

cudaError_t plan_packed(const Problem& p, const Tail& tail, cudaStream_t stream) {
  const int clearing = p.cu_seqlens.data ? std::min(kTailBlocks, 1 + p.S / kPlanThreads) : 0;
  return launch(plan_kernel, 1 + clearing, kPlanThreads, 0, stream, p, tail);
}

}  // namespace mamba3
