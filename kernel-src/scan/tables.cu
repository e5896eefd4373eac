// The tables that the sweeps read: each chunk's own, then the running angle along each sequence. What a final state
// holds besides `ssm` is written here too.
#include <algorithm>

#include "device/dependent_launch.cuh"
#include "device/launch.cuh"
#include "device/values.cuh"
#include "device/warp.cuh"
#include "scan/sequences.cuh"
#include "scan/stages.h"
#include "scan/tables.cuh"

namespace mamba3 {
namespace {

constexpr int kMaxWarps = 32;  // that a block can have
constexpr int kBatch = 8;      // chunks whose angles are in flight at once

// Replaces each chunk's own angle by the one it starts from, and returns the last. Each warp takes a run of chunks.
MAMBA3_DEVICE uint32_t accumulate_phases(const Problem& p, int row, int head, int pair, Span span) {
  __shared__ uint32_t totals[kMaxWarps][kPanelPairs];
  const int warps = blockDim.x / 32, run = (span.end - span.begin + warps - 1) / warps;
  const int begin = span.begin + warp() * run, end = min(begin + run, span.end);
  uint32_t own = 0;
#pragma unroll kBatch
  for (int index = begin; index < end; ++index) own += chunk_bases(p, head, index)[pair];
  __syncthreads();  // frees the last call's totals
  totals[warp()][lane()] = own;
  __syncthreads();  // publishes the totals

  uint32_t phase = 0, last = initial_phase(p, row, head, pair);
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

// A final state's k and v, from the last token of this chunk.
template <class Radians>
MAMBA3_DEVICE void write_last_token(const Problem& p, const State& final, int to, int head, const Chunk& chunk,
                                    Radians radians) {
  for (int i = threadIdx.x; i < p.R * p.pairs; i += blockDim.x) {
    const int r = i / p.pairs, pair = i % p.pairs;
    const float2 biased = last_key(p, chunk, head, r, pair);
    const float2 key = rotation_by(pair < p.Na ? radians(pair) : 0).apply(biased.x, biased.y);
    write(key.x, final.k, to, r, head, pair_column(p, pair, 0));
    write(key.y, final.k, to, r, head, pair_column(p, pair, 1));
  }
  for (int i = threadIdx.x; i < p.P; i += blockDim.x) {
    write(read_at(last_row(p.in.v, chunk, head), p.dtype, i), final.v, to, head, i);
  }
}

// One thread block's work on one sequence of one head, from one row of the initial state to one of the final state.
// `last_chunk()` is called if there is one.
template <class LastChunk>
MAMBA3_DEVICE void link_sequence(const Problem& p, const State& final, int from, int to, int head, Span span,
                                 LastChunk last_chunk) {
  __shared__ float radians[kMaxPairs];
  for (int pair = lane(); pair < rotated_pairs(p); pair += kPanelPairs) {
    const uint32_t last = accumulate_phases(p, from, head, pair, span);
    if (warp() == 0) radians[pair] = to_radians(last);
  }
  if (!final.ssm || to == kNoRow) return;
  if (span.begin == span.end) return copy_state(p, p.in.initial, final, to, head);
  if (p.mamba2) return;
  __syncthreads();  // publishes the radians

  const Chunk chunk = last_chunk();
  for (int pair = threadIdx.x; pair < p.Na; pair += blockDim.x) write(radians[pair], final.angle, to, head, pair);
  write_last_token(p, final, to, head, chunk, [&](int pair) { return radians[pair]; });
}

MAMBA3_DEVICE void clear_counters(const Problem& p) {
  for (int i = threadIdx.x; blockIdx.x == 0 && i < p.counter_count; i += blockDim.x) p.counters[i] = 0;
}

constexpr int kChunkWarps = 4;

// The chunks that have warps of their own. Where seq_idx makes more chunks, those take turns.
constexpr int expected_chunks(const Problem& p) { return p.likely_chunks + (p.seq_idx.data ? p.likely_chunks / 2 : 0); }

// A warp takes `each` chunks.
template <Dtype D, bool Wide>
__global__ void __launch_bounds__(32 * kChunkWarps, kMaxWarps / kChunkWarps)
    chunks_kernel(const __grid_constant__ Problem p, int each) {
  await_primary();
  __shared__ __align__(16) float turns[kChunkWarps][kChunkRows];
  clear_counters(p);
  const unsigned head_groups = (p.H + kChunkWarps - 1) / kChunkWarps;
  const int own_warp = __shfl_sync(kAllLanes, warp(), 0), head = blockIdx.x % head_groups * kChunkWarps + own_warp;
  if (head >= p.H) return;
  const auto find = [&](unsigned index, bool once) {
    if (p.packed) return p.chunks[index];
    return dense_chunk(p, index / dense_chunks(p), index % dense_chunks(p), head == 0 && once);
  };
  const int chunks = total_chunks(p);
  for (int first = blockIdx.x / head_groups * each; first < chunks; first += gridDim.x / head_groups * each)
    TableWriter<D, Wide>(p, head, {first, min(first + each, chunks)}, turns[own_warp], find).write();
}

__global__ void __launch_bounds__(32 * kMaxWarps)
    sequences_kernel(const __grid_constant__ Problem p, const __grid_constant__ State final) {
  await_primary();
  const int sequences = p.seq_idx.data ? p.chunks[total_chunks(p) - 1].sequence + 1 : p.sequences;
  for (int sequence = blockIdx.x / p.H; sequence < sequences; sequence += gridDim.x / p.H) {
    const Span span = sequence_span(p, sequence);
    // Only cu_seqlens makes sequences without a chunk.
    const int from = p.seq_idx.data ? entering_row<false>(p, p.chunks[span.begin]) : sequence;
    const int to = p.seq_idx.data ? leaving_row<false>(p, p.chunks[span.end - 1]) : sequence;
    link_sequence(p, final, from, to, blockIdx.x % p.H, span, [&] { return p.chunks[span.end - 1]; });
  }
}

constexpr int kShortRow = 16;  // chunks, at most kMaxWarps

// Both in one, for dense rows so short that a block has a warp for each chunk. There a launch costs more than the work.
template <Dtype D, bool Wide>
__global__ void __launch_bounds__(32 * kMaxWarps)
    short_rows_kernel(const __grid_constant__ Problem p, const __grid_constant__ State final) {
  __shared__ __align__(16) float turns[kShortRow][kChunkRows];
  clear_counters(p);
  const int batch = blockIdx.x / p.H, head = blockIdx.x % p.H, chunks = dense_chunks(p), first = batch * chunks;
  const auto find = [&](int, bool once) { return dense_chunk(p, batch, warp(), head == 0 && once); };
  if (warp() < chunks) TableWriter<D, Wide>(p, head, {first + warp(), first + warp() + 1}, turns[warp()], find).write();
  __syncthreads();  // publishes the chunks' tables
  link_sequence(p, final, batch, batch, head, {first, first + chunks},
                [&] { return dense_chunk(p, batch, chunks - 1, false); });
}

constexpr int kFinishThreads = 128;

__global__ void __launch_bounds__(kFinishThreads)
    finish_states_kernel(const __grid_constant__ Problem p, const __grid_constant__ State final) {
  const int row = blockIdx.x / p.H, head = blockIdx.x % p.H;
  const Span span = row_span(p, row);
  if (span.begin == span.end) return copy_state(p, p.in.initial, final, row, head);
  if (p.mamba2) return;
  write_last_token(p, final, row, head, chunk_at(p, span.end - 1),
                   [&](int pair) { return read(final.angle, row, head, pair); });
}

}  // namespace

cudaError_t finish_states(const Problem& p, const State& final, cudaStream_t stream) {
  return launch(finish_states_kernel, int64_t{p.sequences} * p.H, kFinishThreads, 0, stream, p, final);
}

cudaError_t build_tables(const Problem& p, const State& final, cudaStream_t stream) {
  constexpr int kBlocksPerRow = 8;    // with seq_idx, where they take turns
  constexpr int kEnoughWarps = 4096;  // to fill a card
  const int chunks = p.likely_chunks / p.sequences;
  const int each = static_cast<int>(std::clamp<int64_t>(int64_t{p.likely_chunks} * p.H / kEnoughWarps, 1, p.ranks));
  const int64_t sequences = int64_t{p.sequences} * p.H * (p.seq_idx.data ? kBlocksPerRow : 1),
                head_groups = (p.H + kChunkWarps - 1) / kChunkWarps;
  const auto threads = [&](int warps) { return 32 * std::clamp(warps, final.ssm ? 4 : 1, kMaxWarps); };
  return pick_dtype(p.in.angles.dtype, [&](auto dtype) {
    constexpr Dtype D = decltype(dtype)::value;
    if (!p.packed && chunks <= kShortRow)
      return launch(p.wide ? short_rows_kernel<D, true> : short_rows_kernel<D, false>, sequences, threads(chunks), 0,
                    stream, p, final);
    const int64_t blocks = (expected_chunks(p) + each - 1) / each * head_groups;
    const auto start = p.wide ? launch_dependent<chunks_kernel<D, true>, Problem, int>
                              : launch_dependent<chunks_kernel<D, false>, Problem, int>;
    const cudaError_t error = start(blocks, 32 * kChunkWarps, 0, stream, p, each);
    if (error != cudaSuccess || (p.mamba2 && !final.ssm)) return error;
    return launch_dependent<sequences_kernel>(sequences, threads((chunks + kBatch - 1) / kBatch), 0, stream, p, final);
  });
}

}  // namespace mamba3
